"""A file that changes under a loaded model raises, and the process lives."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest

import cuca
import lora
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from gguf_files import write_gguf
from tiny_models import tiny

pytestmark = pytest.mark.skipif(os.name != "posix", reason="a mapped file cannot be cut there")


def answer(model):
    return model.complete([1, 2, 3], temperature=0, max_tokens=4, ignore_eos=True).tokens


def copy_keeping_times(path):
    before = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def patch_one_byte(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(b"\x55")


CHANGES = [lambda path: os.truncate(path, 0), copy_keeping_times, patch_one_byte]


def files(folder, role):
    """A config, and the one of its files that has this role."""
    live, shape = folder / "live.gguf", SHAPES["tiny-llama"]
    if role == "adapter":
        return {"source": tiny(), "adapters": {"a": lora.write(live, shape)}}, live
    if role == "shard":
        whole = gguf.GGUFReader(synthetic.write(replace(shape, type="F32"), folder / "whole.gguf"))
        keys = {k: f.contents() for k, f in whole.fields.items() if k.startswith(("llama", "tok"))}
        write_gguf(live, keys, {t.name: t.data for t in whole.tensors}, split_max_tensors=8)
        first, *_, last = sorted(folder.glob("live-*"))
        return {"source": first}, last
    shutil.copyfile(tiny(), live)
    return {"source": tiny(), role: live}, live


@pytest.mark.parametrize("change", CHANGES, ids=["truncated", "same_times", "one_byte"])
@pytest.mark.parametrize("role", ["source", "shard", "adapter", "drafter"])
def test_a_changed_file_is_named_and_closes_the_model(tmp_path, role, change):
    fields, live = files(tmp_path, role)
    with cuca.load(threads=2, **fields) as model:
        answer(model)
        change(live)
        with pytest.raises(cuca.ModelFileError, match=f"{live.name} was overwritten"):
            answer(model)
        assert model.closed


def test_a_file_that_is_renamed_linked_or_replaced_serves_on(tmp_path):
    fields, live = files(tmp_path, "source")
    with cuca.load(threads=1, **fields) as model:
        before = answer(model)
        live.chmod(0o400)
        os.link(live, tmp_path / "link")
        os.replace(shutil.copyfile(tiny(seed=1), tmp_path / "new"), live)
        assert answer(model) == before


def test_a_fault_in_another_map_still_ends_the_process(tmp_path):
    code = """if True:
        import mmap, resource, sys, cuca
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        model = cuca.load(sys.argv[1], threads=1)
        file = open(sys.argv[2], "r+b")
        view = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        view[5000]
    """
    (other := tmp_path / "other").write_bytes(bytes(8192))
    done = subprocess.run([sys.executable, "-c", code, tiny(), other], timeout=60)
    assert done.returncode == -signal.SIGBUS
