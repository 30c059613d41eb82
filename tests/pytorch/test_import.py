"""From a Hugging Face folder to an adapter, held to PyTorch with PEFT."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import fedort
from fedort.importing.import_model import import_model
from tests.pytorch.hub import save_tiny
from tests.support.text import write_rows

PAIRS = [("Where is the rain?", "In the north."), ("And then?", "Further south, in winter."), ("Why?", "No.")]
REVIEWS = [
    ("the best in there", "good"),
    ("no", "bad"),
    ("thin and bitter, the lot", "bad"),
    ("fine", "fair"),
]


def padded(rows, fill):
    return torch.tensor([row + [fill] * (max(map(len, rows)) - len(row)) for row in rows])


def batch_of(ids, labels):
    mask = padded([[1] * len(row) for row in ids], 0)
    return {"input_ids": padded(ids, 0), "attention_mask": mask, "labels": labels}


def answers(tokenizer):
    """The batch that transformers' own tokenizer and template give, with a loss on the responses."""
    ids, labels = [], []
    for prompt, response in PAIRS:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        if tokenizer.chat_template:
            start = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
            whole = tokenizer.apply_chat_template(chat)["input_ids"][:-1]  # without the last line break
        else:
            start, whole = (
                tokenizer(text)["input_ids"] for text in (f"{prompt}\n", f"{prompt}\n{response}</s>")
            )
        ids.append(whole)
        labels.append([-100] * len(start) + whole[len(start) :])
    return batch_of(ids, padded(labels, -100))


def reviews(tokenizer):
    ids = tokenizer([text for text, _ in REVIEWS])["input_ids"]
    return batch_of(ids, torch.tensor([["bad", "fair", "good"].index(label) for _, label in REVIEWS]))


def tagged(tokenizer):
    encoded = tokenizer([text.split() for text, _ in REVIEWS], is_split_into_words=True)
    labels = []
    for row, (text, _) in enumerate(REVIEWS):
        owners, words = encoded.word_ids(row), text.split()
        firsts = [None if a == b else b for a, b in zip([None, *owners], owners, strict=False)]
        labels.append([-100 if at is None else int(words[at] == "the") for at in firsts])
    return batch_of(encoded["input_ids"], padded(labels, -100))


ANSWERS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
LABELLED = [{"text": text, "label": label} for text, label in REVIEWS]
WORDS = [{"tokens": t.split(), "tags": ["THE" if w == "the" else "O" for w in t.split()]} for t, _ in REVIEWS]
CASES = {
    "gpt2": ("gpt2", "causal-lm", hf.AutoModelForCausalLM, ANSWERS, answers),
    "llama": ("llama", "causal-lm", hf.AutoModelForCausalLM, ANSWERS, answers),
    "bert": ("bert", "classification", hf.AutoModelForSequenceClassification, LABELLED, reviews),
    "bert for words": ("bert", "token-classification", hf.AutoModelForTokenClassification, WORDS, tagged),
}


@pytest.mark.parametrize("case", CASES)
def test_a_round_is_peft_s_and_the_exports_load(case, tmp_path):
    kind, task, auto, rows, make_batch = CASES[case]
    base, data = (
        save_tiny(kind, tmp_path / "base"),
        write_rows(tmp_path / "sites" / "only.jsonl", rows).parent,
    )
    keys = {"rounds": 1, "data.holdout": 0, "local": {"steps": 3, "lr": 0.2, "momentum": 0.5}}
    keys |= {"local.micro_batch_size": 2} if kind == "gpt2" else {}
    experiment = fedort.Experiment.load(import_model(str(base), task, tmp_path / "imported", data), keys)
    run = fedort.simulate(experiment, tmp_path / "run", workers=1)
    options = {"num_labels": len(experiment.data.classes)} if experiment.data.classes else {}

    def adapted(number, **settings):
        adapter = run.export(tmp_path / f"adapter-{number}", number, format="peft")
        return peft.PeftModel.from_pretrained(auto.from_pretrained(base, **options), adapter, **settings)

    reference, losses = adapted(0, is_trainable=True), []
    batch = make_batch(hf.AutoTokenizer.from_pretrained(tmp_path / "adapter-0"))
    optimizer = torch.optim.SGD([p for p in reference.parameters() if p.requires_grad], lr=0.2, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := reference(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.01 and run.metrics[0]["train_loss"] == pytest.approx(
        np.mean(losses), abs=1e-5
    )
    trained = adapted(1)
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (trained, reference)), rtol=0, atol=2e-5)

    predictor, real = fedort.Predictor(run), batch["attention_mask"] > 0
    inputs = {name: batch.get(name, torch.zeros_like(batch["input_ids"])) for name in predictor.input_names}
    merged, report = auto.from_pretrained(
        run.export(tmp_path / "merged", format="safetensors"), output_loading_info=True
    )
    assert not any(report.values())
    for module in trained, merged:
        ours, theirs = predictor(inputs), module(**inputs).logits.detach()
        torch.testing.assert_close(
            *(x[real] if x.ndim == 3 else x for x in (ours, theirs)), rtol=0, atol=1e-4
        )
    if case == "bert":
        assert merged.config.id2label == {0: "bad", 1: "fair", 2: "good"}
    if case == "llama":
        start = batch["input_ids"][:1, : int((batch["labels"][0] >= 0).nonzero()[0])]
        written = trained.generate(input_ids=start, max_new_tokens=6, do_sample=False)[0, start.shape[1] :]
        expected = hf.AutoTokenizer.from_pretrained(base).decode(written, skip_special_tokens=True)
        assert fedort.generate(run, [PAIRS[0][0]], tokens=6) == [expected]


def test_a_model_of_pictures_runs_on_its_sample(tmp_path):
    base = save_tiny("vit", tmp_path / "base")
    path = import_model(str(base), "classification", tmp_path / "imported", classes=["cat", "dog", "eel"])
    experiment = fedort.Experiment.load(path, {"rounds": 1, "local.steps": 2})
    assert (experiment.data.image_size, experiment.data.std) == ((16, 16), (0.25,) * 3)
    run = fedort.simulate(experiment, tmp_path / "run", workers=1)
    module = hf.AutoModelForImageClassification.from_pretrained(
        base, num_labels=3, ignore_mismatched_sizes=True
    )
    pictures = torch.rand(2, 3, 16, 16)
    theirs = peft.PeftModel.from_pretrained(module, run.export(tmp_path / "adapter", format="peft"))(
        (pictures - 0.5) / 0.25
    )
    torch.testing.assert_close(fedort.Predictor(run)(255 * pictures), theirs.logits, rtol=0, atol=1e-4)


def test_what_cannot_be_imported_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    base = save_tiny("gpt2", tmp_path / "base")

    def altered(name, without=(), **config):
        folder = shutil.copytree(base, tmp_path / name, ignore=shutil.ignore_patterns(*without))
        (folder / "config.json").write_text(
            json.dumps(json.loads((base / "config.json").read_text()) | config)
        )
        return folder

    pickled = altered("pickled", ["*.safetensors"])
    torch.save({}, pickled / "pytorch_model.bin")
    remote = altered("remote", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (remote / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for source, task, cause in [
        ("nobody/nothing", "causal-lm", "no such folder, and the hub gave no model of that name"),
        (altered("unknown", model_type="abacus"), "causal-lm", "does not know its architecture"),
        (altered("t5", model_type="t5"), "causal-lm", "an encoder with a decoder"),
        (base, "image-classification", "gpt2 has no model for image-classification. It has causal-lm"),
        (altered("bare", ["tokenizer*"]), "causal-lm", "its tokenizer is missing"),
        (pickled, "causal-lm", "pass --allow-pickle"),
        (remote, "causal-lm", "pass --trust-remote-code"),
    ]:
        with pytest.raises(fedort.InputError, match=cause):
            import_model(str(source), task, tmp_path / "imported")
    assert not (tmp_path / "ran").exists() and not list(tmp_path.glob("imported*"))
