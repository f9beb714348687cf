"""A text is the same text however it was saved, and is never garbled in silence."""

import bz2
import gzip
import lzma
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from data.samples import TEXT, write

from samestep.data import decode
from samestep.data.decode import read_text
from samestep.errors import UsageError

UNICODE = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
LEGACY = {
    "cp1252": "Le café est prêt, dit-elle. “Naïve” – isn’t it?\nÀ bientôt, señor Müller.\n",
    "cp1251": "Сегодня утром шёл дождь, и мы остались дома читать книги.\nВечером выглянуло солнце.\n",
    "shift_jis": "今日は朝から雨が降っています。駅まで傘を持って歩きました。\n明日は晴れるといいですね。\n",
    "gb18030": "今天早上下了很大的雨，我们在家里看书。\n到了晚上，天气变好了，大家一起出去散步。\n",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_forms_and_line_ends(encoding, line_end, text_of, small_blocks):
    path = write("a.txt", ("\ufeff" + TEXT.replace("\n", line_end)).encode(encoding))
    assert text_of(path) == read_text(path) == TEXT


@pytest.mark.parametrize("packer", [gzip, bz2, lzma])
def test_compression_is_known_by_content(packer, text_of):
    packed = packer.compress(TEXT.encode("utf-16"))
    assert text_of(write("a.txt", packed)) == TEXT
    for damaged in (packed[:-9], packed[:40] + bytes(20) + packed[60:]):
        with pytest.raises(UsageError, match=r"a\.txt is damaged"):
            text_of(write("a.txt", damaged))


def test_the_locale_does_not_matter(corpus_of):
    expected = corpus_of(write("a.txt", TEXT), tokenizer="char").fingerprint
    script = (
        "import sys\n"
        "from samestep.data.config import DataConfig\n"
        "from samestep.data.corpus import prepare\n"
        "print(prepare(DataConfig(('a.txt',), 'char')).fingerprint)\n"
        "print(*{'torch', 'tokenizers', 'pyarrow', 'huggingface_hub'} & {*sys.modules})"
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "SAMESTEP_CACHE": "fresh"}
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | ascii_only, text=True)
    assert output.split() == [expected]  # and no heavy library was imported


@pytest.mark.parametrize("encoding", LEGACY)
def test_an_old_encoding_must_be_named(encoding, text_of):
    text = "Title\r\n\r\n" + LEGACY[encoding] * 5
    path = write("old.txt", text.encode(encoding))
    with pytest.raises(UsageError, match=r"old\.txt is not valid UTF-8 at b'Title.*--encoding"):
        text_of(path)
    assert text_of(path, encoding=encoding) == text.replace("\r", "")


def test_bad_bytes_are_never_skipped(text_of):
    for damaged in (TEXT.encode() * 100 + b"\xff" + TEXT.encode(), (TEXT + "雨").encode()[:-1]):
        with pytest.raises(UsageError, match="not valid UTF-8"):
            text_of(write("a.txt", damaged))


@pytest.mark.parametrize("encoding", UNICODE[1:])
def test_wide_text_with_no_mark_is_refused_until_its_encoding_is_named(encoding, text_of):
    write("mixed/a.txt", TEXT.encode(encoding))
    write("mixed/b.txt", "\ufeff" + TEXT)  # a mark wins over --encoding
    with pytest.raises(UsageError, match=r"a\.txt is not .*--encoding"):
        text_of("mixed")
    with pytest.raises(UsageError, match=f"{encoding[:6]}-le or {encoding[:6]}-be"):
        text_of("mixed", encoding=encoding[:6])
    assert text_of("mixed", encoding=encoding) == TEXT + TEXT


@pytest.mark.parametrize("encoding", ["utf-9", "base64", "rot13", ""])
def test_unknown_encodings(encoding, text_of):
    with pytest.raises(UsageError, match="not a known text encoding"):
        text_of(write("a.txt", TEXT), encoding=encoding)


@pytest.mark.parametrize(
    "text", ["\x1b[1mbold\x1b[0m\x0c" + TEXT, TEXT + "\x00" + TEXT, "one\x00 two\n", "on\x00e two\n\n"]
)
def test_a_stray_control_character_is_still_text(text, text_of):
    assert text_of(write("a.txt", text)) == text


def test_small_files_that_cannot_be_read(monkeypatch):
    write("noise.toml", random.Random(0).randbytes(500))
    write("old.toml", "# café\n".encode("cp1252"))
    write("long.toml", "a" * 101)
    monkeypatch.setattr(decode, "MAX_WHOLE_CHARS", 100)
    for name, message in [
        ("gone.toml", "No such file"),
        (".", "directory"),
        ("noise.toml", "not valid"),
        ("old.toml", "caf.*Save it as UTF-8"),
        ("long.toml", "over 100 characters"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_text(Path(name))
