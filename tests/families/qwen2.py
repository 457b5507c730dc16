from tests.support.family import Family, Sync

FAMILY = Family(
    name="qwen2",
    tiny={"rms_norm_eps": 1e-3},
    quick=True,
    refused=(("use_sliding_window", True),),
    syncs=(Sync({"tp": 2}, {"tp": 2}),),
)
