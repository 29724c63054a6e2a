"""Reward adapters as trainers leave them, and prompts that must reach a model in the form that it was trained on."""

import json
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import llama_export
from llama_export import Error
from llama_export.serve import pooling
from llama_torch.checkpoint import open_checkpoint
from tests.pooling import models
from tests.pooling.models import CHAT, TEXTS, assert_close, their_scores


def trained(base, folder, kind=transformers.AutoModelForSequenceClassification, settings={}, **lora):  # noqa: B006
    torch.manual_seed(0)
    model = kind.from_pretrained(base, **settings)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **lora)).eval()
    model.save_pretrained(folder)
    return model


def loaded(checkpoint, folder, context=models.CONTEXT):
    return llama_export.load(llama_export.export(checkpoint, folder / "a", "cpu", max_context=context))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.write_base(tmp_path_factory.mktemp("base"), surround="<s> $A", template=models.TEMPLATE)


def test_a_reward_adapter_as_trl_trains_it(base, tmp_path):
    """It has no task type, and only its tokenizer says that the end token pads."""
    settings = {"num_labels": 1, "pad_token_id": models.EOS}
    model = trained(base, tmp_path / "adapter", settings=settings, modules_to_save=["score"])
    transformers.AutoTokenizer.from_pretrained(base, pad_token="</s>").save_pretrained(tmp_path / "adapter")
    with loaded(tmp_path / "adapter", tmp_path) as llm:
        assert_close(llm.classify([CHAT, CHAT * 2]), their_scores(base, [CHAT, CHAT * 2], model))


def test_a_saved_head_says_more_than_the_task_type(base, tmp_path):
    trained(base, tmp_path / "scores", modules_to_save=["score"])
    trained(base, tmp_path / "writes", transformers.AutoModelForCausalLM, modules_to_save=["score", "lm_head"])
    for name, task in [("scores", "classify"), ("writes", "generate")]:
        models.update_json(tmp_path / name / "adapter_config.json", task_type="CAUSAL_LM", auto_mapping=None)
        assert open_checkpoint(str(tmp_path / name)).config.task == task


def test_a_config_beside_an_adapter_names_its_labels(base, tmp_path):
    settings = {"id2label": {0: "rude", 1: "spam"}, "problem_type": "multi_label_classification", "pad_token_id": 7}
    trained(base, tmp_path, settings=settings, task_type="SEQ_CLS").config.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    assert checkpoint.config.labels == ("rude", "spam")
    assert (checkpoint.text.pooling.activation, checkpoint.text.pooling.pad_token_id) == ("sigmoid", 7)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(transformers.AutoModelForSequenceClassification, "score.weight"), (transformers.AutoModel, "how to pool")],
)
def test_an_adapter_that_never_generated_is_not_taken_to(base, kind, reason, tmp_path):
    trained(base, tmp_path, kind)
    with pytest.raises(Error, match=reason):
        open_checkpoint(str(tmp_path))


def test_nor_is_a_reward_model_with_a_class_of_its_own(tmp_path):
    models.update_json(models.write_base(tmp_path, "qwen2") / "config.json", architectures=["Qwen2ForRewardModel"])
    with pytest.raises(Error, match=r"Qwen2ForRewardModel.*code of its own"):
        open_checkpoint(str(tmp_path))


def test_an_embedders_tokenizer_with_code_of_its_own_is_refused(tmp_path):
    code = {"AutoTokenizer": ["own.Tokenizer", "own.TokenizerFast"]}
    models.update_json(models.write_published(tmp_path) / "tokenizer_config.json", auto_map=code, add_eos_token=True)
    with pytest.raises(Error, match=r"tokenizer_config\.json: `auto_map`"):
        open_checkpoint(str(tmp_path))


def test_an_embedding_adapters_patterns_lack_the_model_prefix(embedder, tmp_path):
    name = "layers.0.self_attn.v_proj"
    model = trained(embedder.checkpoint, tmp_path, transformers.AutoModel, alpha_pattern={f"^{name}": 64})
    theirs = model.merge_and_unload().get_submodule(name).weight
    torch.testing.assert_close(open_checkpoint(str(tmp_path)).read("layers.0.qkv.weight")[-len(theirs) :], theirs)


def test_a_chat_that_is_written_out_gets_no_second_bos(classifier):
    tokenizer = transformers.AutoTokenizer.from_pretrained(classifier.checkpoint)
    text, theirs = tokenizer.apply_chat_template(CHAT, tokenize=False), their_scores(classifier.checkpoint, [CHAT])
    with llama_export.load(classifier.artifact()) as llm:
        for cut in (None, -1):
            assert_close(llm.classify([text], truncate_prompt_tokens=cut), theirs)


def test_a_model_that_reads_chats_cuts_a_long_text_as_its_library_does(tmp_path):
    options = {"template": models.TEMPLATE, "default_prompt_name": "query", "longest": 96}
    source, texts = models.write_today(tmp_path / "saved", "lasttoken", **options), [*TEXTS, "".join(TEXTS) * 9]
    library = SentenceTransformer(str(source), device="cpu")
    with loaded(source, tmp_path, context=96) as llm:
        assert_close(llm.embed(texts), library.encode(texts))
        library.max_seq_length = 60
        assert_close(llm.embed(texts, truncate_prompt_tokens=60), library.encode(texts))


def test_what_would_be_embedded_otherwise_than_asked_is_refused(embedder):
    with llama_export.load(embedder.artifact()) as llm:
        with pytest.raises(Error, match="plain text"):
            llm.embed([CHAT])
        with pytest.raises(Error, match="no prompt can go in front"):
            llm.embed([[1, 2]], prompt_name="query")
        with pytest.raises(Error, match="truncate_prompt_tokens"):
            llm.embed(["b" * 700])


def test_a_reply_is_written_a_vector_at_a_time(monkeypatch):
    parts = []
    monkeypatch.setattr(pooling, "to_json", lambda value: parts.append(json.dumps(value)) or parts[-1])
    requests = [SimpleNamespace(vector=np.full(100, index), prompt_tokens=2) for index in range(9)]
    reply = json.loads(pooling.PooledCall(requests, lambda vector: {"embedding": vector.tolist()}).reply("a}"))
    assert reply["data"] == [{"index": index, "embedding": [index] * 100} for index in range(9)]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("a}", 18) and max(map(len, parts)) < 400
