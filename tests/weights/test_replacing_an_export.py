from megarl.weights.export import replace_folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_new_export_replaces_the_weights_and_keeps_what_the_user_added_or_edited(tmp_path):
    same = {"config.json": "{}", "additional_chat_templates/a.jinja": "a"}
    added = {"README.md": "card", "model-awq.safetensors": "mine", "onnx/model.onnx": "mine too"}
    old = {"model-00001-of-00002.safetensors": "old", "model.safetensors.index.json": "old"}
    new = {"model.safetensors": "new", "generation_config.json": "the source's"}
    write(tmp_path / "hf", same | added | old | {"generation_config.json": "edited"})
    write(tmp_path / "hf.earlier", {"LICENSE": "left by a killed export", "model.safetensors": "older"})
    write(tmp_path / "hf.partial", same | new)
    replace_folder(tmp_path / "hf", tmp_path / "hf.partial")
    files = {str(f.relative_to(tmp_path / "hf")): f.read_text() for f in tmp_path.rglob("*") if f.is_file()}
    kept = {"generation_config.json.earlier-1": "edited", "LICENSE": "left by a killed export"}
    assert files == same | added | new | kept
