import json
import re
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

import cuca
from cuca import _runtime
from cuca.device import GPU_BACKENDS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it

ROOT = Path(__file__).parent.parent


def read(path):
    return tomllib.loads((ROOT / path).read_text(encoding="utf-8"))


def test_every_version_is_cargos():
    projects = [ROOT / "pyproject.toml", *ROOT.glob("rust/wheels/*/pyproject.toml")]
    pins = [re.findall(r'"cuca[^"=]*==([^"]+)"', path.read_text()) for path in projects]
    assert len(pins) == 5 and all(pins)
    versions = {cuca.__version__, _runtime.native_for().VERSION, *(v for p in pins for v in p)}
    assert versions == {read("Cargo.toml")["workspace"]["package"]["version"]}


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_each_backend_has_an_extra_and_a_wheel_with_its_own_package(backend):
    folder = ROOT / "rust/wheels" / backend
    wheel = read(folder / "pyproject.toml")
    [extra] = read("pyproject.toml")["project"]["optional-dependencies"][backend]
    assert extra.startswith(wheel["project"]["name"] + "==")
    assert wheel["tool"]["maturin"]["features"] == [backend]
    assert wheel["tool"]["maturin"]["module-name"] == f"cuca_{backend}._native"
    assert (folder / f"cuca_{backend}/__init__.py").exists()


def test_the_install_command_follows_where_cuca_came_from(monkeypatch, tmp_path):
    def command(**origin):
        installed = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda name: installed)
        return _runtime.install_command("cuda")

    assert command(url=ROOT.as_uri()) == f'pip install "{ROOT / "rust/wheels/cuda"}"'
    assert command(url="https://example.org/cuca", vcs_info={"commit_id": "abc"}) == (
        'pip install "cuca-cuda @ git+https://example.org/cuca@abc#subdirectory=rust/wheels/cuda"'
    )
    base, cuda = (tmp_path / f"{n}-{cuca.__version__}-cp310.whl" for n in ("cuca", "cuca_cuda"))
    base.touch()
    assert command(url=base.as_uri()) == command()
    cuda.touch()
    assert command(url=base.as_uri()) == f'pip install "{cuda}"'
    assert command().endswith("pip install . ./rust/wheels/cuda")


def test_the_public_names_exist():
    assert [name for name in cuca.__all__ if not hasattr(cuca, name)] == []
