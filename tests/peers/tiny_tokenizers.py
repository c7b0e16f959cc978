"""Small tokenizers of each kind, trained by their own libraries on the project's documents."""

import io
import json
from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers import Regex, pre_tokenizers, processors

TOKENS = 600
TEXT = (
    "The loader's plan:  it's 12345 tensors, I'LL say, in 3.50 GiB!\n\n\tThey've\r\n"
    "read modelLayouts/files?! /usr/bin naïve 模型 😀 ... a   b \n"
)

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = [CONTRACTION, LEAD + r"\p{L}+"]
CASED = [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*"]


def _split(words, digits, after_marks=""):
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*"
    pattern = "|".join([*words, digits, marks, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])
    return [pre_tokenizers.Split(Regex(pattern), "isolated"), _bytes(use_regex=False)]


def _bytes(**options):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, **options)


# By llama.cpp's name: the steps, and whether a word that is a token skips the merges.
SPLITTERS = {
    "gpt-2": ([_bytes()], False),
    "smollm": ([pre_tokenizers.Digits(individual_digits=True), _bytes()], False),
    "llama-bpe": (_split(WORDS, r"\p{N}{1,3}"), True),
    "dbrx": (_split(WORDS, r"\p{N}{1,3}"), False),
    "qwen2": (_split(WORDS, r"\p{N}"), False),
    "tekken": (_split(CASED, r"\p{N}", "/"), True),
    "gpt-4o": (_split([f"{word}{CONTRACTION}?" for word in CASED], r"\p{N}{1,3}", "/"), False),
}


def _corpus():
    lines = (Path(__file__).parents[2] / "docs/layouts.md").read_text().splitlines()
    return lines + [TEXT] * 50


def write_byte_level(folder, splitter="llama-bpe"):
    steps, ignore_merges = SPLITTERS[splitter]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    # Trained on whole lines, it has merges across words, so that a wrong split gives other tokens.
    tokenizer.pre_tokenizer = _bytes(use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=TOKENS - 1,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_tokens(["<think>"])
    if ignore_merges:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def write_sentencepiece(folder, adds_space=True):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=TOKENS,
        byte_fallback=True,
        character_coverage=0.98,
        add_dummy_prefix=adds_space,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
