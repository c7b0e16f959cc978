"""llama.cpp's programs and its converter, as scripts/llama-cpp-environment installs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loader"
PROGRAMS = CACHE / "llama.cpp/bin"
CONVERTER = CACHE / "llama.cpp-converter"

needs_llama_cpp = pytest.mark.skipif(
    not (PROGRAMS / "llama-completion").exists(),
    reason="llama.cpp is not installed: scripts/llama-cpp-environment needs micromamba",
)

# One Python for all, since it takes longer to start than to convert a tiny model.
CONVERT_EACH = """
import json, sys
sys.path.insert(0, sys.argv[1])
from convert_hf_to_gguf import main
for sys.argv[1:] in json.loads(sys.argv[2]):
    main()
"""


def run(*command):
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def program(name, *arguments):
    return run(PROGRAMS / f"llama-{name}", *arguments)


def convert(outtype, files):
    """`files` maps each model's folder to the file to write."""
    # By default the folder names the model, and "phi3" makes llama.cpp expect that one's tokens.
    options = ["--outtype", outtype, "--model-name", "model"]
    jobs = [[str(folder), *options, "--outfile", str(file)] for folder, file in files.items()]
    run(sys.executable, "-c", CONVERT_EACH, CONVERTER, json.dumps(jobs))


def generate(file, prompt, count):
    options = ("--temp", 0, "-no-cnv", "--no-warmup", "-c", 256, "-t", 1)
    return program("completion", "-m", file, "-p", prompt, "-n", count, *options)


def tokens(file, text):
    prompt = file.with_suffix(".prompt")
    prompt.write_bytes(text.encode())
    return json.loads(program("tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape"))


def last_logits(file, prompt, context=256):
    """The prompt's tokens, and the logits after them, with the attention in fp32."""
    out = file.with_suffix(".logits")
    options = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", context, "-t", 1)
    program(
        "debug", "-m", file, "-p", prompt, "--save-logits", "--logits-output-dir", out, *options
    )
    name = f"{out}/llamacpp-{file.stem}"
    return np.fromfile(f"{name}-tokens.bin", np.int32), np.fromfile(f"{name}.bin", np.float32)


def contents(file):
    """Its keys, each with its types, and its tensors."""
    reader = gguf.GGUFReader(file)
    keys = {name: (field.types, field.contents()) for name, field in reader.fields.items()}
    tensors = {t.name: (t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in reader.tensors}
    return keys, tensors
