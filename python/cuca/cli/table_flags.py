"""The flags of `cuca batch` that make its input and its output tables."""

from __future__ import annotations

import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cuca import ConfigError, LocalModelConfig, _lower, sources
from cuca._runtime import native_for
from cuca.cli.flags import decoded

if TYPE_CHECKING:
    from cuca.batch.tables import Prompt, Task, Template, TextOptions


@dataclass(frozen=True)
class TableFlags:
    prompt: Annotated[
        str | None,
        Option("--prompt", metavar="TEXT", help="For a table: text with a {column}, or @FILE."),
    ] = None
    system: Annotated[
        str | None, Option("--system", metavar="TEXT", help="The system message, likewise.")
    ] = None
    embed: Annotated[
        bool, Option("--embed", help="Embed the prompts. An encoder does so without it.")
    ] = False
    truncate: Annotated[
        bool, Option("--truncate", help="Cut a text that is too long to embed.")
    ] = False
    prompt_name: Annotated[
        str | None, Option(metavar="NAME", help="One of the embedder's prompts, such as `query`.")
    ] = None
    delimiter: Annotated[
        str | None, Option(metavar="CHAR", help="Of a CSV output, and one to try on the input.")
    ] = None
    header_line: Annotated[
        int | None, Option(metavar="N", min=1, help="The line with the columns' names.")
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of an input that is not Unicode, as cp1252.")
    ] = None

    def files(self) -> list[str]:
        """The paths that these flags name."""
        return [path for text in (self.prompt, self.system) if (path := _file_of(text))]

    def check_unused(self, source: Path, output: Path) -> None:
        """For a job with no `prompt`, which is in OpenAI's batch format."""
        from cuca.batch.tables import is_table

        given = [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value]
        if causes := [str(path) for path in (source, output) if is_table(path)] + given:
            raise ConfigError(
                f"with {causes[0]} the job is on a table, which needs a prompt that names its "
                'columns, as in --prompt "Translate: {text}"'
            )

    def read(self, source: Path, output: Path) -> Prompt:
        """Checks all of the input, which needs no model."""
        from cuca.batch.tables import Prompt, Template, open_table

        user, system = _template(self.prompt) or Template(""), _template(self.system)
        if not (names := [*user.names, *(system.names if system else ())]):
            raise ConfigError("--prompt names no column: write one in single braces, as {text}")
        return Prompt(user, system, open_table(source, output, names, self.text_options()))

    def text_options(self) -> TextOptions:
        from cuca.batch.tables import TextOptions

        delimiter = "\t" if self.delimiter in ("tab", r"\t") else self.delimiter
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
            raise ConfigError(f"--delimiter takes one character or `tab`, not {delimiter!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(f"--encoding `{self.encoding}` is not known") from None
        return TextOptions(delimiter, self.header_line, self.encoding)

    def task(
        self, config: LocalModelConfig, options: dict[str, Any], progress: sources.OnProgress
    ) -> Task:
        """Goes by the model's file, so that what would fail every row is refused at once."""
        from cuca.batch.tables import Chat, Embedding

        model = _lower.trace_for(native_for().Gguf(sources.resolve(config, progress)), config)
        if not (self.embed or model.encoder):
            if self.truncate or self.prompt_name:
                raise ConfigError("--truncate and --prompt-name are for embeddings: add --embed")
            return Chat(options.get("schema"))
        if model.pooling in (None, "rank"):
            why = (
                "is a reranker, which tables do not take" if model.pooling else "has no embeddings"
            )
            raise ConfigError(f"`{config.source}` {why}")
        unused = [name for name in options if name != "adapter"] + ["system"] * bool(self.system)
        if unused:
            raise ConfigError(f"an embedding has no use for --{unused[0].replace('_', '-')}")
        return Embedding(self.truncate, self.prompt_name)


def _file_of(text: str | None) -> str | None:
    """`@{user} wrote` is a prompt, and no file."""
    return text[1:] if text and text.startswith("@") and "{" not in text else None


def _template(text: str | None) -> Template | None:
    from cuca.batch.tables import Template

    if path := _file_of(text):
        try:
            text = decoded(Path(path).expanduser().read_bytes()).rstrip("\n")
        except UnicodeDecodeError as error:
            raise ConfigError(f"{path} is not UTF-8 text: {error}") from None
    return None if text is None else Template(text)
