from orchestrator.settings.user_code import with_local_imports


def test_local_imports_are_followed_and_installed_packages_are_not(tmp_path, monkeypatch):
    used = {
        "models/main.py": "import torch, beside\ndef make():\n    from pkg.inner import thing",
        "models/beside.py": "import main",
        "pkg/__init__.py": "",
        "pkg/inner.py": "from . import broken",
        "pkg/broken.py": "def (",
    }
    for name, text in (used | {"pkg/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert with_local_imports(tmp_path / "models/main.py") == {tmp_path / name for name in used}
