import torch

from megarl_kernels import torch_backend
from megarl_kernels.backends import load_backend


def test_rows_past_two_to_the_31_elements(where, tmp_path):
    stride, width = 2**30 + 64, 100
    if where.device == "cpu":
        # A sparse file: only the pages that are touched take any room.
        storage = torch.from_file(str(tmp_path / "logits"), shared=True, size=2 * stride + width)
        (tmp_path / "logits").unlink()
    else:
        storage = torch.empty(2 * stride + width, device=where.device)
    near = torch.randn(3, width, generator=torch.Generator().manual_seed(0)).to(where.device)
    far = storage.as_strided((3, width), (stride, 1)).copy_(near)
    columns = torch.tensor([0, -1, 99], device=where.device)
    kernels = load_backend(where.backend, far.device)

    stats = kernels.row_stats(far, columns)
    torch.testing.assert_close(stats, torch_backend.row_stats(near, columns))
    kernels.row_grad(far, columns, stats, far)
    torch_backend.row_grad(near, columns, stats, near)
    torch.testing.assert_close(far, near, rtol=1e-5, atol=1e-4)
