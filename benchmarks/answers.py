"""Does lower recall change the answer? Small language models judge SciFact's labelled claims.

python -m benchmarks.answers SCIFACT_FOLDER [LANGUAGE_MODEL ...]

Needs `pip install sentence-transformers`. Answers are cached by prompt.
"""

import argparse
import dbm
import hashlib
import re
from functools import cached_property
from pathlib import Path

import numpy as np

import meanbit
from benchmarks.common import Dataset, table
from benchmarks.scifact_data import CACHE, embed_scifact, read_chunks, read_claims
from meanbit.core.analysis.ranking import bootstrap
from meanbit.core.arrays.exact import recall, top_k

MODELS = ("google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct")
PASSAGES = 3
SENTENCES = 2
PASSAGE_WORDS = 70


class Judge:
    """A model's answer is whichever of yes and no it finds likelier as its first word."""

    def __init__(self, name, answers):
        self.name, self.answers = name, answers

    def says_yes(self, prompt):
        key = hashlib.sha256(f"{self.name}\n{prompt}".encode()).hexdigest()
        if key not in self.answers:
            self.answers[key] = repr(self._margin(prompt))
        return float(self.answers[key]) > 0

    @cached_property
    def _loaded(self):
        import transformers as hub

        two_part = hub.AutoConfig.from_pretrained(self.name).is_encoder_decoder
        kind = hub.AutoModelForSeq2SeqLM if two_part else hub.AutoModelForCausalLM
        model = kind.from_pretrained(self.name, dtype="bfloat16").eval()
        return hub.AutoTokenizer.from_pretrained(self.name), model

    def _margin(self, prompt):
        import torch

        tokenizer, model = self._loaded
        if model.config.is_encoder_decoder:
            extra = {"decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id]])}
        else:
            chat = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            extra = {"logits_to_keep": 1}
        with torch.inference_mode():
            logits = model(**tokenizer(prompt, return_tensors="pt"), **extra).logits[0, -1].float()
        yes, no = (
            logits[[tokenizer.encode(word, add_special_tokens=False)[0] for word in words]]
            for words in (("yes", "Yes"), ("no", "No"))
        )
        return float(yes.logsumexp(0) - no.logsumexp(0))


def excerpt(chunk, claim):
    """The chunk's sentences that share most words with the claim, in their own order."""

    def words(text):
        return set(re.findall(r"\w{4,}", text.lower()))

    sentences = re.split(r"(?<=[.?!]) ", chunk)
    best = sorted(sentences, key=lambda each: -len(words(each) & words(claim)))[:SENTENCES]
    return " ".join(" ".join(sorted(best, key=sentences.index)).split()[:PASSAGE_WORDS])


def prompt(claim, chunks):
    passages = "".join(f"{excerpt(chunk, claim)}\n\n" for chunk in chunks)
    return f"{passages}Claim: {claim}\n\nIs the claim true? Answer yes or no."


def retrievals(chunks, claims):
    """For each way to search, and each control, the chunks that each claim gets."""
    yield "exact search", top_k(claims @ chunks.T, PASSAGES)
    yield "no passages", np.empty((len(claims), 0), int)
    yield "random passages", np.random.default_rng(0).integers(len(chunks), size=(len(claims), 3))
    sample = Dataset("scifact", chunks, claims).sample
    for codec in ("binary", "binary-centred", "allocated"):
        space = meanbit.fit(sample, scores="original", codec=codec)
        yield f"`{codec}`", top_k(space.score_codes(claims, space.encode(chunks)), PASSAGES)


def interval(values, style=".2f"):
    found = bootstrap(np.asarray(values, float))
    return f"{found.value:{style}} ({found.low:{style}} to {found.high:{style}})"


def balanced_gain(right, control, labels):
    """A 95% interval for the paired gain in the mean of the two labels' accuracies.

    Most claims are supported, so plain accuracy rewards a model that merely says yes more often.
    """
    gains, random = right.astype(float) - control, np.random.default_rng(0)
    means = [
        random.choice(part, (2000, len(part))).mean(1) for part in (gains[labels], gains[~labels])
    ]
    return np.quantile(np.mean(means, 0), [0.025, 0.975])


def report(judge, claims, owners, texts, found):
    labels = np.array([claim.label == "SUPPORT" for claim in claims])
    answers, rows = {}, []
    for name, picks in found:
        pairs = list(zip(claims, picks, strict=True))
        prompts = (prompt(claim.text, [texts[row] for row in own]) for claim, own in pairs)
        said = answers[name] = np.array([judge.says_yes(each) for each in prompts])
        if name == "exact search":
            truth = picks
        evidence = np.mean([any(owners[row] in c.abstracts for row in own) for c, own in pairs])
        right = said == labels
        figures = (recall(truth, picks), evidence, said.mean())
        rows.append(
            [
                name,
                *(f"{figure:.2f}" for figure in figures),
                interval(said == answers["exact search"]),
                interval(right),
                f"{(right[labels].mean() + right[~labels].mean()) / 2:.2f}",
            ]
        )
    print(f"\n{judge.name}: {len(claims)} claims, {labels.mean():.0%} of them supported\n")
    header = ["Passages", f"Recall@{PASSAGES}", "Right abstract", "Says yes", "Agrees with exact"]
    table([*header, "Accuracy", "Balanced"], rows)
    print()
    right = {name: said == labels for name, said in answers.items()}
    gains = {name: balanced_gain(right["exact search"], right[name], labels) for name in right}
    for name, (low, high) in list(gains.items())[1:]:
        print(f"Balanced accuracy, exact search less {name}: {low:+.2f} to {high:+.2f}")
    if min(gains["no passages"][0], gains["random passages"][0]) <= 0:
        print("This model does no better with the right passages, so its result shows nothing.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="SciFact in BEIR layout")
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders")
    parser.add_argument("--encoder", default="intfloat/e5-small-v2")
    parser.add_argument("--cache", default=CACHE)
    options = parser.parse_args()
    chunks, vectors = embed_scifact(options.folder, options.encoder, options.cache)
    owners, texts = read_chunks(options.folder)
    claims = read_claims(options.folder)
    vectors = vectors[[claim.label is not None for claim in claims]]
    claims = [claim for claim in claims if claim.label]
    with dbm.open(str(Path(options.cache, "answers")), "c") as answers:
        for model in options.models:
            report(Judge(model, answers), claims, owners, texts, retrievals(chunks, vectors))


if __name__ == "__main__":
    main()
