"""The chat of `cuca run`, with real keys on a pseudo-terminal, and its images."""

import os
import stat
import sys
import threading

import pytest
from PIL import Image

import cuca
from cuca.cli import main
from serving import write_model

pty = pytest.importorskip("pty", reason="needs a pseudo-terminal")
tty = pytest.importorskip("tty")

ENTER, ALT_ENTER, UP, CTRL_C = "\r", "\x1b\r", "\x1b[A", "\x03"
AT_THE_PROMPT = "\0"  # The keys after it wait for the first prompt, and so for its history.
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("terminal")))


@pytest.fixture
def run(path, tmp_path, monkeypatch):
    """Types `keys` at `cuca run`. Gives what each turn asked the model, and the screen's text."""
    monkeypatch.setenv("CUCA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")  # nothing here would answer
    asked, stream = [], cuca.BlockingModel.chat_stream

    def record(model, messages, **options):
        asked.append(messages[-1]["content"])
        return stream(model, "Hi", **options)

    monkeypatch.setattr(cuca.BlockingModel, "chat_stream", record)

    def call(keys, *arguments, status=0):
        from prompt_toolkit.application import create_app_session

        keyboard, terminal = pty.openpty()
        tty.setraw(terminal)
        first, _, later = f"{keys}/exit\r".partition(AT_THE_PROMPT)
        os.write(keyboard, first.encode())
        screen = bytearray()

        def watch():
            unsent = later
            while not screen.endswith(b"\0"):
                screen.extend(os.read(keyboard, 1 << 16))
                if unsent and b">>>" in screen:
                    os.write(keyboard, unsent.encode())
                    unsent = ""

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        asked.clear()
        flags = ["--device", "cpu", "-t", "1", "-c", "256", "-n", "2", "--chat-template", TEMPLATE]
        with (
            open(terminal, encoding="utf-8") as stdin,
            open(os.dup(terminal), "w", encoding="utf-8") as stdout,
            monkeypatch.context() as patch,
            create_app_session(),
        ):
            for name, file in {"stdin": stdin, "stdout": stdout, "stderr": stdout}.items():
                patch.setattr(sys, name, file)
            with pytest.raises(SystemExit) as ending:
                main(["run", path, *flags, *arguments])
            print(end="\0", file=stdout, flush=True)
            watcher.join(60)
        os.close(keyboard)
        assert ending.value.code == status, screen.decode()
        return list(asked), screen.decode()

    return call


def test_a_message_can_have_several_lines(run):
    keys = f"a{ALT_ENTER}b{ENTER}c\\{ENTER}d{ENTER}" + f'"""{ENTER}  e\\{ENTER}f"""{ENTER}'
    assert run(keys)[0] == ["a\nb", "c\nd", "  e\\\nf"]


def test_a_paste_is_one_message_and_waits_for_enter(run):
    keys = "Fix: " + pasted("def é():\r\n\treturn 1 \\\r\n/clear\r\n") + f"Thanks{ENTER}"
    assert run(keys)[0] == ["Fix: def é():\n\treturn 1 \\\n/clear\nThanks"]


def test_ctrl_c_drops_what_was_typed(run):
    assert run(f"never{CTRL_C}this{ENTER}{ENTER}")[0] == ["this"]


def test_what_is_typed_is_kept_privately_unless_refused(run, tmp_path):
    run(f"one{ALT_ENTER}two{ENTER}")
    run(f"secret{ENTER}", "--no-history")
    kept = tmp_path / "chat-history"
    assert "+one\n+two\n" in kept.read_text() and "secret" not in kept.read_text()
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert run(f"{AT_THE_PROMPT}{UP}{UP}!{ENTER}")[0] == ["one\ntwo!"]  # past the /exit


def test_a_history_that_cannot_be_written_does_not_stop_the_chat(run, tmp_path):
    (tmp_path / "chat-history").mkdir()
    asked, screen = run(f"a{ENTER}")
    assert asked == ["a"] and "not kept for later chats" in screen


def test_a_misspelt_command_is_not_sent_but_other_slashes_are(run):
    asked, screen = run(f"/claer{ENTER}/etc/hosts{ENTER}/no_think{ENTER}/help{ENTER}")
    assert asked == ["/etc/hosts", "/no_think"]
    assert "Did you mean /clear?" in screen and "/image FILE" in screen


def test_images_go_with_the_next_message_only(run, tmp_path, monkeypatch):
    monkeypatch.setattr(cuca.BlockingModel, "chat_tokens", lambda *_, **__: [])
    files = {"red": tmp_path / "a.png", "blue": tmp_path / "my b.png"}
    for colour, file in files.items():
        Image.new("RGB", (8, 8), colour).save(file)
    a, b = ({"type": "image", "image": file.read_bytes()} for file in files.values())
    text = {"type": "text", "text": "x"}
    keys = f"/image '{tmp_path}/my b.png'{ENTER}x{ENTER}y{ENTER}/image {tmp_path}/my b.png{ENTER}"
    keys += f"/clear{ENTER}z{ENTER}"
    assert run(keys, "--image", f"{tmp_path}/a.png")[0] == [[a, b, text], "y", "z"]
    assert run("", "x", "--image", f"{tmp_path}/a.png")[0] == [[a, text]]


def test_an_image_that_cannot_be_used_is_refused_and_the_chat_goes_on(run, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"not a picture")
    Image.new("RGB", (8, 8)).save(tmp_path / "good.png")
    names = ("", "gone.png", tmp_path / "bad.png", tmp_path / "good.png")
    asked, screen = run("".join(f"/image {name}{ENTER}" for name in names) + f"x{ENTER}")
    causes = ("name the picture", "gone.png: No such", "bad.png is damaged", "reads no images")
    assert asked == ["x"] and [cause for cause in causes if cause not in screen] == []
    assert "gone.png" in run("", "x", "--image", "gone.png", status=1)[1]
    assert "--raw takes no" in run("", "x", "--raw", "--image", "a.png", status=1)[1]
