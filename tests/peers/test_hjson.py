"""Our Hjson reader against the `hjson` package, on seeded random documents.

`loader config` passes the section loader.serve through unchanged, which shows what was read.
"""

import json
import random

import hjson
import pytest

BLANKS = ["", " ", "\t", "\n", "\n\n  ", " # a: {\n", "// 'b' ]\n", " /* c,\n* d */ "]
NUMBERS = ["0", "-0", "7", "-12", "0.5", "2.0", "5e8", "1E-5", "-1.25e+3", "1e300", "123456789012"]
BARE = [
    *["8 GiB", "007", "1.", "-", "+1", "1e", "0x10", "1 2", "true story", "nullable", "True"],
    *[
        "a, b # c",
        "http://host/path",
        "C:\\models\\x",
        "it's",
        'say "x"',
        "x: {y} [z]",
        "é 模型 😀",
    ],
]
LETTERS = "abc xyz019#/*,:{}[]'\"\\\t\né模😀"


def text(rng):
    return "".join(rng.choices(LETTERS, k=rng.randrange(8)))


def quoted(rng, value):
    double = json.dumps(value, ensure_ascii=rng.random() < 0.5)
    return rng.choice([double, "'" + double[1:-1].replace("'", "\\'") + "'"])


def block(rng):
    indent = " " * rng.randrange(5)
    lines = [" " * rng.randrange(7) + text(rng).replace("'", "' ") for _ in range(rng.randrange(4))]
    opening = rng.choice(["\n", " \n", "", " "])
    return f"\n{indent}'''{opening}" + "\n".join(lines) + rng.choice(["", f"\n{indent}"]) + "'''"


def key(rng, index):
    bare = rng.choice(["k", "a-b", "a.b", "é", "1", "x/y", "true"]) + f"_{index}"
    return rng.choice([bare + rng.choice(["", " "]), quoted(rng, f"{text(rng)}_{index}")])


def items(rng, depth, keyed):
    result = rng.choice(BLANKS)
    for index in range(rng.randrange(6) if depth else 30):
        result += f"{key(rng, index)}:{rng.choice(BLANKS)}" if keyed else ""
        result += value(rng, depth + 1) + rng.choice([",", "\n", " ,\n", " # end\n"])
        result += rng.choice(BLANKS)
    return result


def value(rng, depth):
    spellings = [
        lambda: rng.choice(NUMBERS),
        lambda: rng.choice(["true", "false", "null"]),
        lambda: rng.choice(BARE) + rng.choice(["\n", "  \n"]),
        lambda: quoted(rng, text(rng)),
        lambda: block(rng),
        lambda: "{" + items(rng, depth, keyed=True) + "}",
        lambda: "[" + items(rng, depth, keyed=False) + "]",
    ]
    return rng.choice(spellings if depth < 4 else spellings[:-2])()


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_reader_agrees_with_the_hjson_package(loader, tmp_path, newline):
    for seed in range(200):
        rng = random.Random(seed)
        document = "loader: {serve: {" + items(rng, 0, keyed=True) + "}}"
        document = rng.choice(["{%s}", "%s", "# title\n%s\n", "\ufeff%s"]) % document
        document = document.replace("\n", newline)
        path = tmp_path / f"{seed}.hjson"
        path.write_bytes(document.encode())
        expected = hjson.loads(document, object_pairs_hook=dict)["loader"]["serve"]
        assert len(expected) == 30
        assert loader.json("config", "--config", path)["serve"] == expected, path
