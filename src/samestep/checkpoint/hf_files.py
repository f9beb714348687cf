"""The files that come with a Hugging Face model beside its weights: config, tokenizer and chat template.

A run keeps those of its --init model byte for byte, so that `export` can give them back without the source.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from samestep.data import hub
from samestep.data.chat.template import BUILT_IN, HOW_TO_NAME, ChatTemplate
from samestep.data.decode import read_text
from samestep.data.tokenizer import Tokenizer
from samestep.errors import UsageError
from samestep.files import read_whole

Files = Mapping[str, bytes]  # by name

FORMAT = 1
STORED = "hf_files.json"  # what `pack` gives, in a checkpoint or in a model file's header
CONFIG, GENERATION, TEMPLATE = "config.json", "generation_config.json", "chat_template.jinja"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
PATTERNS = (
    *(CONFIG, GENERATION, "preprocessor_config.json", "processor_config.json"),
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
    *(TEMPLATE, "chat_template.json", "additional_chat_templates/*.jinja"),
)


def read(folder: Path) -> Files:
    paths = [path for pattern in PATTERNS for path in sorted(folder.glob(pattern)) if path.is_file()]
    return {path.relative_to(folder).as_posix(): read_whole(path) for path in paths}


def pack(files: Files) -> dict[str, str]:
    """The text to store, under its name; nothing if there are no files."""
    packed = {name: base64.b64encode(zlib.compress(data, 1)).decode() for name, data in files.items()}
    return {STORED: json.dumps({"format": FORMAT, "files": packed})} if files else {}


def unpack(text: str | None, where: object) -> Files:
    stored: Any = json.loads(text) if text else {"format": FORMAT, "files": {}}
    if stored["format"] > FORMAT:
        raise UsageError(f"{where} has a {STORED} of format {stored['format']}; upgrade samestep to read it")
    for name in stored["files"]:  # they are written out again, so none may be code or lead out of the folder
        if not any(PurePosixPath("/", ".", name).match(f"/{each}") for each in PATTERNS) or name[0] == "/":
            raise UsageError(f"{where} is damaged: its {STORED} names the file {name!r}")
    return {name: zlib.decompress(base64.b64decode(data)) for name, data in stored["files"].items()}


def parse(files: Files, name: str) -> dict[str, Any]:
    """A JSON file's object; empty if there is no such file."""
    try:
        contents = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"the model's {name} is not valid JSON ({error}); correct it, or download it again"
        ) from error
    if not isinstance(contents, dict):
        raise UsageError(f"the model's {name} does not hold a JSON object; download it again")
    if name == CONFIG and not isinstance(contents.get("architectures"), list | None):
        raise UsageError(f"architectures in the model's {name} must be a list of names; correct it")
    return contents


def updated(files: Files, name: str, changes: Mapping[str, Any]) -> Files:
    """With these keys set in one JSON file, which keeps its bytes if it has them already."""
    contents = parse(files, name)
    if contents == {**contents, **changes}:
        return files
    return {**files, name: (json.dumps({**contents, **changes}, indent=2) + "\n").encode()}


def without(files: Files, name: str, key: str) -> Files:
    """With this key taken out of one JSON file."""
    contents = parse(files, name)
    if key not in contents:
        return files
    return updated({**files, name: b"{}"}, name, {each: contents[each] for each in contents if each != key})


def with_tokenizer(files: Files, tokenizer: Tokenizer, seq: int) -> Files:
    """With files for the run's tokenizer, unless that came from the source."""
    if TOKENIZER in files:
        return files
    text = tokenizer.to_json()
    added = {token["id"]: token["content"] for token in json.loads(text).get("added_tokens") or ()}
    config = {
        # The architecture's own class would rebuild the pipeline, and give other ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": seq,
        "clean_up_tokenization_spaces": False,
        # Naming an ordinary token here would make it an added one, and change the ids of text that spells it.
        **({"eos_token": added[tokenizer.eos_id]} if tokenizer.eos_id in added else {}),
    }
    return updated({**files, TOKENIZER: text.encode(), TOKENIZER_CONFIG: b"{}"}, TOKENIZER_CONFIG, config)


def with_context(files: Files, source: Files, seq: int) -> Files:
    """With another `seq` than `with_tokenizer` was given, if it was that which made the tokenizer's files."""
    return files if TOKENIZER in source else updated(files, TOKENIZER_CONFIG, {"model_max_length": seq})


def chat_template(
    files: Files, named: str | None, tokenizer: Tokenizer, seq: int
) -> tuple[ChatTemplate, Files]:
    """The template that --chat-template names, or the model's own; and the files of a model that follows it.

    Those have the template, and stop at its end-of-turn token.
    """
    files = with_tokenizer(files, tokenizer, seq)
    if named:
        text = _named_template(named)
        files = {name: data for name, data in files.items() if "chat_template" not in name}
        if "chat_template" in parse(files, TOKENIZER_CONFIG):  # which other tools read first
            files = updated(files, TOKENIZER_CONFIG, {"chat_template": text or None})
        if text:
            files = {**files, TEMPLATE: text.encode()}
    stops = special_ids(files, "eos_token_id")
    template = ChatTemplate(
        {name: data for name, data in files.items() if name != GENERATION}, stops, start_ids(files)
    )
    if template.end_of_turn_id not in (None, *stops):
        files = updated(files, GENERATION, {"eos_token_id": [template.end_of_turn_id, *stops]})
    return template, files


def template_text(files: Files) -> str:
    """The source of all the model's chat templates; empty if it has none."""
    texts = [data.decode(errors="replace") for name, data in files.items() if name.endswith(".jinja")]
    return "".join(texts) or str(parse(files, TOKENIZER_CONFIG).get("chat_template") or "")


def _named_template(named: str) -> str:
    path = Path(named).expanduser()
    if named in BUILT_IN:
        return BUILT_IN[named]
    if path.is_file():
        return read_text(path)
    if not path.is_dir() and ("/" not in named or not hub.is_name(named) or path.suffix == ".jinja"):
        raise UsageError(f"there is no chat template {named}. {HOW_TO_NAME}")
    files = read(path if path.is_dir() else hub.download(named, TEMPLATE, TOKENIZER_CONFIG))
    text = (
        files[TEMPLATE].decode() if TEMPLATE in files else parse(files, TOKENIZER_CONFIG).get("chat_template")
    )
    if not isinstance(text, str):
        raise UsageError(f"{named} has no one chat template. {HOW_TO_NAME}")
    return text


def special_ids(files: Files, key: str) -> list[int]:
    """`eos_token_id` or `bos_token_id`, as `generate` in transformers would find it."""
    ids = parse(files, GENERATION).get(key)
    ids = parse(files, CONFIG).get(key) if ids is None else ids
    return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]


def start_ids(files: Files) -> list[int]:
    """What the source's tokenizer puts before a text."""
    if TOKENIZER not in files:
        return []
    import tokenizers

    if parse(files, TOKENIZER_CONFIG).get("add_bos_token"):
        return special_ids(files, "bos_token_id")
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(parse(files, TOKENIZER)))
    tokenizer.no_padding()
    encoding = tokenizer.encode("a")
    return encoding.ids[: encoding.sequence_ids.index(0)] if 0 in encoding.sequence_ids else []
