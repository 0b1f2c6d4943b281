"""The flags that commands share, with llama.cpp's spellings as aliases.

A command takes a whole group by naming its class as the type of a parameter:

    def command(model: ModelFlags, request: RequestFlags, as_json: Json = False) -> None:
        with progress_bars() as on_progress:
            loaded = cuca.load(model.config(on_progress=on_progress))
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import io
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

from typer import Argument, Option

import cuca
from cuca import ConfigError, LocalDevice

T = TypeVar("T")
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _flag(*names: str, help: str, metavar: str | None = None, hidden: bool = False) -> Any:
    return Option(*names, help=help, metavar=metavar, hidden=hidden, show_default=False)


def _number(*names: str, help: str) -> Any:
    return _flag(*names, help=help, metavar="N")


DeviceFlag = Annotated[
    str | None,
    _flag(
        "--device",
        "-dev",
        metavar="DEVICE",
        help="cpu, auto, or GPUs as `cuca devices` names them, joined by commas. "
        "By default $CUCA_LOCAL_DEVICE, or else cpu.",
    ),
]
QuantizeFlag = Annotated[
    str | None, _flag("--quantize", metavar="FORMAT", help="For a checkpoint: q8_0, q4_0 or f16.")
]
HfTokenFlag = Annotated[
    str | None, _flag("--hf-token", metavar="TOKEN", help="By default the Hub's login.")
]
AdapterFlag = Annotated[
    str | None, _flag("--adapter", metavar="NAME", help="Which of --adapters to apply.")
]
NoProjectorFlag = Annotated[
    bool, _flag("--no-projector", "--no-mmproj", help="Text only: leave out the projector.")
]
CacheDirFlag = Annotated[
    Path | None, _flag("--cache-dir", metavar="DIR", help="For converted models and kernels.")
]


@dataclass(frozen=True)
class ModelFlags:
    """The fields of `LocalModelConfig`. A flag that is left out leaves its field's default."""

    source: Annotated[
        str | None,
        Argument(
            metavar="MODEL",
            help="A GGUF file, a checkpoint folder, a preset or owner/name[:QUANT].",
        ),
    ] = None
    model: Annotated[
        str | None,
        _flag("--model", "-m", "--hf-repo", "-hf", metavar="MODEL", help="MODEL, as a flag."),
    ] = None
    device: DeviceFlag = None
    context_length: Annotated[
        str | None,
        _number("--context-length", "--ctx-size", "-c", help="Prompt and reply together, or fit."),
    ] = None
    quantize: QuantizeFlag = None
    gpu_layers: Annotated[
        str | None,
        _number("--gpu-layers", "--n-gpu-layers", "-ngl", help="Layers on the GPU, or fit."),
    ] = None
    cpu_experts: Annotated[
        bool | None, _flag("--cpu-experts", "--cpu-moe", help="Keep experts in host memory.")
    ] = None
    expert_cache: Annotated[
        str | None,
        _flag("--expert-cache", metavar="SIZE", help="GPU memory for those: auto, 4GiB or 0."),
    ] = None
    tensor_split: Annotated[
        str | None, _flag("--tensor-split", "-ts", metavar="N,N", help="Each GPU's share.")
    ] = None
    split_mode: Annotated[
        str | None, _flag("--split-mode", "-sm", metavar="MODE", help="layer, row or none.")
    ] = None
    main_gpu: Annotated[
        int | None, _number("--main-gpu", "-mg", help="Which of the GPUs is the main one, from 0.")
    ] = None
    memory_limit: Annotated[
        str | None,
        _flag("--memory-limit", metavar="SIZE", help="Most to take on each device: 10GiB."),
    ] = None
    kv_type: Annotated[
        str | None, _flag("--kv-type", metavar="TYPE", help="The K/V cache: f16 or q8_0.")
    ] = None
    kv_tokens: Annotated[
        int | None, _number("--kv-tokens", help="The K/V pool that all requests share.")
    ] = None
    batch_tokens: Annotated[
        int | None, _number("--batch-tokens", "--batch-size", "-b", help="Most tokens in a step.")
    ] = None
    max_sequences: Annotated[
        int | None, _number("--max-sequences", "-np", help="Requests that run at once.")
    ] = None
    max_queue: Annotated[int | None, _number("--max-queue", help="Requests that may wait.")] = None
    drafter: Annotated[
        str | None, _flag("--drafter", metavar="DRAFTER", help="auto, lookup, mtp or a model.")
    ] = None
    draft_tokens: Annotated[
        int | None, _number("--draft-tokens", help="Tokens drafted in a step.")
    ] = None
    adaptive_drafts: Annotated[
        bool | None,
        _flag("--adaptive-drafts/--no-adaptive-drafts", help="Draft only as far as it saves time."),
    ] = None
    adapters: Annotated[
        list[str] | None, _flag("--adapters", metavar="NAME=FILE", help="A LoRA file. Repeatable.")
    ] = None
    projector: Annotated[
        str | None,
        _flag(
            "--projector",
            "--mmproj",
            "-mm",
            metavar="PROJECTOR",
            help="For images: an mmproj file or its repository. By default the model's own.",
        ),
    ] = None
    no_projector: NoProjectorFlag = False
    max_image_tokens: Annotated[
        int | None,
        _number("--max-image-tokens", "--image-max-tokens", help="Scale an image to at most this."),
    ] = None
    kernels: Annotated[
        str | None, _flag("--kernels", metavar="KERNELS", help="tuned, or burn's stock ones: burn.")
    ] = None
    threads: Annotated[int | None, _number("--threads", "-t", help="CPU threads.")] = None
    chat_template: Annotated[
        str | None, _flag("--chat-template", metavar="JINJA", help="The template's text, or @FILE.")
    ] = None
    cache_dir: CacheDirFlag = None
    hf_token: HfTokenFlag = None
    flash_attn: Annotated[bool, _flag("--flash-attn", "-fa", help="Always on.")] = False
    mmap: Annotated[bool, _flag("--mmap", help="Always on.")] = False

    def fields(self) -> dict[str, Any]:
        """The config's fields that were given."""
        if self.source is not None and self.model is not None:
            raise ConfigError(f"two models were named: `{self.source}` and `{self.model}`")
        fields = _given(
            self,
            context_length=lambda text: _count_or_fit(text) or "fit",
            gpu_layers=lambda text: -1 if text == "all" else _count_or_fit(text),
            tensor_split=lambda text: [float(share) for share in text.split(",")],
            memory_limit=lambda text: int(text) if text.isdigit() else text,
            adapters=lambda pairs: dict(map(_pair, pairs)),
            chat_template=_text_or_file,
        )
        if self.model is not None:
            fields["source"] = self.model
        fields["device"] = parse_devices(self.device, self.main_gpu)
        if self.no_projector:
            if self.projector is not None:
                raise ConfigError("--no-projector contradicts --projector")
            fields["projector"] = None
        for name in ("model", "main_gpu", "no_projector", "flash_attn", "mmap"):
            fields.pop(name, None)
        return fields

    def config(self, **defaults: Any) -> cuca.LocalModelConfig:
        """`defaults` are the command's own, for fields that no flag has set."""
        fields = {**defaults, **self.fields()}
        if "source" not in fields:
            raise ConfigError("name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct")
        return cuca.LocalModelConfig(**fields)


@dataclass(frozen=True)
class SamplingFlags:
    """The fields of `Sampling`."""

    temperature: Annotated[
        float | None, _number("--temperature", "--temp", help="0 is greedy.")
    ] = None
    top_k: Annotated[int | None, _number("--top-k", help="Keep the N likeliest; 0 is off.")] = None
    top_p: Annotated[float | None, _number("--top-p", help="Keep this much probability.")] = None
    min_p: Annotated[
        float | None, _number("--min-p", help="Drop tokens under this share of the likeliest.")
    ] = None
    seed: Annotated[int | None, _number("--seed", "-s", help="Makes a reply repeat.")] = None
    repetition_penalty: Annotated[
        float | None, _number("--repetition-penalty", "--repeat-penalty", help="1 is off.")
    ] = None
    presence_penalty: Annotated[float | None, _number("--presence-penalty", help="0 is off.")] = (
        None
    )
    frequency_penalty: Annotated[float | None, _number("--frequency-penalty", help="0 is off.")] = (
        None
    )
    logit_bias: Annotated[
        list[str] | None,
        _flag("--logit-bias", metavar="ID=BIAS", help="Added to a token's logit. Repeatable."),
    ] = None
    repeat_last_n: Annotated[
        int | None, _number("--repeat-last-n", help="Tokens that those penalties see; -1 is all.")
    ] = None
    dry_multiplier: Annotated[
        float | None, _number("--dry-multiplier", help="Penalty on extending a repeat; 0 is off.")
    ] = None
    dry_base: Annotated[
        float | None, _number("--dry-base", help="Its growth with each token of the repeat.")
    ] = None
    dry_allowed_length: Annotated[
        int | None, _number("--dry-allowed-length", help="Tokens that may repeat for free.")
    ] = None
    dry_penalty_last_n: Annotated[
        int | None, _number("--dry-penalty-last-n", help="Tokens that DRY searches; -1 is all.")
    ] = None
    dry_sequence_breakers: Annotated[
        list[str] | None,
        _flag(
            "--dry-sequence-breakers",
            "--dry-sequence-breaker",
            metavar="TEXT",
            help="Ends a repeat. Repeatable; `none` for none.",
        ),
    ] = None
    top_n_sigma: Annotated[
        float | None,
        _number(
            "--top-n-sigma", "--top-nsigma", help="Keep logits within N deviations of the top."
        ),
    ] = None
    typical_p: Annotated[
        float | None,
        _number("--typical-p", "--typical", help="Keep this much of the most typical; 1 is off."),
    ] = None
    xtc_probability: Annotated[
        float | None, _number("--xtc-probability", help="How often to drop the top choices.")
    ] = None
    xtc_threshold: Annotated[
        float | None, _number("--xtc-threshold", help="How likely a top choice is, at least.")
    ] = None
    dynatemp_range: Annotated[
        float | None, _number("--dynatemp-range", help="Vary the temperature so far, by entropy.")
    ] = None
    dynatemp_exponent: Annotated[
        float | None, _number("--dynatemp-exponent", "--dynatemp-exp", help="The entropy's power.")
    ] = None
    samplers: Annotated[
        str | None,
        _flag("--samplers", metavar="A;B", help="Which act, in order, as in top_k;temperature."),
    ] = None

    def sampling(self) -> cuca.Sampling:
        names = {field.name for field in dataclasses.fields(cuca.Sampling)}
        return cuca.Sampling(**{k: v for k, v in self.options().items() if k in names})

    def options(self) -> dict[str, Any]:
        """The options that were given."""
        return _given(
            self,
            logit_bias=lambda pairs: {int(id): float(bias) for id, bias in map(_pair, pairs)},
            dry_sequence_breakers=lambda texts: [] if texts == ["none"] else texts,
            samplers=lambda text: text.replace("typ_p", "typical_p").replace(",", ";").split(";"),
            max_tokens=lambda count: None if count == -1 else count,
            thinking=lambda text: {"on": True, "off": False}.get(text, text),
            schema=lambda text: json.loads(_text_or_file(text)),
            grammar=_text_or_file,
            suffix=_text_or_file,
            template_args=lambda text: json.loads(_text_or_file(text)),
        )


@dataclass(frozen=True)
class RequestFlags(SamplingFlags):
    """The options of a request."""

    max_tokens: Annotated[
        int | None, _number("--max-tokens", "--n-predict", "-n", help="Most tokens in a reply.")
    ] = None
    stop: Annotated[
        list[str] | None, _flag("--stop", metavar="TEXT", help="Ends a reply. Repeatable.")
    ] = None
    ignore_eos: Annotated[
        bool | None, _flag("--ignore-eos", help="Go on past the end of the turn.")
    ] = None
    thinking: Annotated[
        str | None, _flag("--thinking", metavar="LEVEL", help="on, off, low, medium or high.")
    ] = None
    thinking_budget: Annotated[
        int | None, _number("--thinking-budget", help="Most tokens of thinking.")
    ] = None
    schema: Annotated[
        str | None,
        _flag("--schema", "--json-schema", metavar="JSON", help="The reply's schema, or @FILE."),
    ] = None
    regex: Annotated[
        str | None, _flag("--regex", metavar="PATTERN", help="What the reply must match.")
    ] = None
    grammar: Annotated[
        str | None, _flag("--grammar", metavar="TEXT", help="In GBNF or Lark, or @FILE.")
    ] = None
    suffix: Annotated[
        str | None,
        _flag("--suffix", metavar="TEXT", help="With --raw, fill in before this text or @FILE."),
    ] = None
    adapter: AdapterFlag = None
    template_args: Annotated[
        str | None, _flag("--template-args", metavar="JSON", help="Variables for the template.")
    ] = None


def parse_devices(text: str | None, main_gpu: int | None = None) -> Any:
    """`--device` as the config takes it: "auto", a device, or a list with the main GPU first."""
    text = os.environ.get("CUCA_LOCAL_DEVICE") or "cpu" if text is None else text
    names = [name.strip().lower() for name in text.split(",")]
    if main_gpu is not None:
        if len(names) == 1 and names[0] in cuca.device.GPU_BACKENDS:
            names = [f"{names[0]}:{main_gpu}"]
        elif names[0] not in ("cpu", "auto") and 0 <= main_gpu < len(names):
            names.insert(0, names.pop(main_gpu))
        else:
            raise ConfigError(f"--main-gpu {main_gpu} names none of the GPUs in --device {text}")
    if names == ["auto"]:
        return "auto"
    devices = [LocalDevice.parse(name) for name in names]
    return devices if len(devices) > 1 else devices[0]


def expand_groups(command: Callable[..., T]) -> Callable[..., T]:
    """For typer: the same command, with each dataclass parameter replaced by its fields."""
    # On Python 3.10, get_type_hints would hide an annotation whose default is None in an Optional.
    types = inspect.get_annotations(command, eval_str=True)
    groups: dict[str, Any] = {
        n: kind for n, kind in types.items() if dataclasses.is_dataclass(kind)
    }
    parameters = []
    for owner in inspect.signature(command).parameters.values():
        if group := groups.get(owner.name):
            hints = get_type_hints(group, include_extras=True)
            members = inspect.signature(group).parameters.values()
        else:
            hints, members = types, {"": owner}.values()
        parameters += [p.replace(kind=p.KEYWORD_ONLY, annotation=hints[p.name]) for p in members]

    @functools.wraps(command)
    def expanded(**values: Any) -> T:
        built = {
            name: group(**{field: values.pop(field) for field in get_type_hints(group)})
            for name, group in groups.items()
        }
        return command(**built, **values)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded


def respell(arguments: Sequence[str]) -> list[str]:
    """Handles the spellings of llama.cpp that a flag cannot, such as `-fa on`."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    if "--list-devices" in arguments[:end]:
        return ["devices"]
    kept: list[str] = []
    for previous, argument in zip(["", *arguments], arguments[:end], strict=False):
        if previous == "--grammar-file":
            kept[-1:] = ["--grammar", f"@{argument}"]
        elif previous not in ("-fa", "--flash-attn") or argument not in ("on", "auto", "off"):
            kept.append(argument)
        elif argument == "off":
            raise ConfigError("flash attention cannot be turned off")
    return [*kept, *arguments[end:]]


def _given(flags: Any, **parsers: Callable[[Any], object]) -> dict[str, Any]:
    given = {}
    for name, value in vars(flags).items():
        try:
            if value is not None:
                given[name] = parsers[name](value) if name in parsers else value
        except ValueError as error:
            raise ConfigError(f"--{name.replace('_', '-')}: {error}") from None
    return given


def _count_or_fit(text: str) -> int | str:
    if text in ("fit", "auto"):
        return "fit"
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"`{text}` is neither a whole number nor `fit`") from None


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"`{text}` has no `=`")
    return name, value


def _text_or_file(text: str) -> str:
    return decoded(Path(text[1:]).expanduser().read_bytes()) if text.startswith("@") else text


def decoded(data: bytes) -> str:
    """Text as editors and shells save it: with any byte-order mark, and any line ending."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def files_read(flags: ModelFlags, request: SamplingFlags) -> list[str]:
    """The paths that these flags name, which a command must not write to."""
    values = (*vars(flags).values(), *vars(request).values())
    texts = [value[1:] for value in values if isinstance(value, str) and value.startswith("@")]
    adapters = [pair.partition("=")[2] for pair in flags.adapters or ()]
    models = (flags.source, flags.model, flags.drafter, flags.projector)
    return [*filter(None, models), *adapters, *texts]
