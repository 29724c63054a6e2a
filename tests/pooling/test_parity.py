"""Embeddings and scores in ragged batches, against sentence-transformers, transformers and PEFT."""

from contextlib import closing

import onnx
import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, processors

import llama_export
from llama_export import Error
from llama_export.artifact.manifest import read_manifest
from llama_export.backends.trt import library
from llama_export.backends.trt.plan import avoidable_waste
from llama_export.package import package
from llama_torch.checkpoint import open_checkpoint
from llama_torch.pooling import MODES
from tests.backends import standins
from tests.checkpoints import relative_error
from tests.pooling import models
from tests.pooling.models import CHAT, CONTEXT, TEXTS, assert_close, their_embeddings, their_scores

RUNTIMES = [("cpu", "auto"), ("cpu", "onnxruntime"), ("onnx", "auto"), ("onnx", "torch")]


def loaded(checkpoint, folder, **options):
    return llama_export.load(llama_export.export(checkpoint, folder / "a", "cpu", max_context=CONTEXT, **options))


def results(llm, prompts=TEXTS):
    return llm.embed(prompts) if llm.manifest.config.task == "embed" else llm.classify(prompts)


def expected(subject):
    embeds = (subject.checkpoint / "modules.json").exists()
    return (their_embeddings if embeds else their_scores)(subject.checkpoint)


@pytest.mark.parametrize(("target", "backend"), RUNTIMES)
def test_every_runtime_matches(either, target, backend):
    with llama_export.load(either.artifact(target), backend=backend, max_batch=3) as llm:
        assert_close(results(llm), expected(either))
        assert results(llm, []).shape == (0, llm.manifest.config.output_size)


@pytest.mark.skipif(not library.installed(library.RTX), reason="tensorrt-rtx is not installed")
@pytest.mark.parametrize(("dtype", "quantize", "bound"), [("fp32", None, 2e-5), ("fp16", "int8", 0.1)])
def test_an_engine_builds_and_its_graph_matches(either, dtype, quantize, bound, monkeypatch, tmp_path):
    manifest = read_manifest(folder := either.artifact("tensorrt", dtype=dtype, quantize=quantize, gpus=("8.9",)))
    assert dtype == "fp32" or not avoidable_waste(manifest.engine["plan"], manifest.engine["cache_access"])
    standins.install_runtime(monkeypatch, standins.install_gpu(monkeypatch, tmp_path), folder, manifest)
    with llama_export.load(folder, max_batch=2) as llm:
        assert relative_error(results(llm), expected(either)) < bound


def test_no_graph_has_a_vocabulary_head(either):
    graph = onnx.load(either.artifact() / "model.onnx", load_external_data=False).graph
    assert [weight.name for weight in graph.initializer if 259 in weight.dims] == ["embedding.weight"]
    assert [node.op_type for node in graph.node if "embedding.weight" in node.input] == ["Gather"]


def test_prompts_dimensions_and_cuts(embedder):
    source = embedder.checkpoint
    with llama_export.load(embedder.artifact()) as llm:
        assert_close(
            llm.embed(TEXTS[:2], prompt_name="query"), their_embeddings(source, TEXTS[:2], prompt_name="query")
        )
        assert_close(llm.embed(["", "a"], prompt="Say: "), their_embeddings(source, ["", "a"], prompt="Say: "))
        assert_close(
            llm.embed(TEXTS, dimensions=8), their_embeddings(source, truncate_dim=8, normalize_embeddings=True)
        )
        with pytest.raises(Error, match=r"prompts\[1\]: .*--max-context"):  # the checkpoint would read it whole
            llm.embed(["a", "b" * 700])
        assert_close(llm.embed(["b" * 70_000], truncate_prompt_tokens=-1), their_embeddings(source, ["b" * 639]))
        for options in ({"prompt_name": "passage"}, {"dimensions": 65}, {"truncate_prompt_tokens": 0}):
            with pytest.raises(Error, match=r"query, document|must be"):
                llm.embed(["a"], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"modes": MODES, "normalize": False, "longest": 600},
        {"modes": MODES, "include_prompt": False, "default_prompt_name": "query", "truncate_dim": 380},
        {"template": models.TEMPLATE, "default_prompt_name": "query", "longest": CONTEXT},
    ],
    ids=["every mode", "without the prompt", "as a chat"],
)
def test_what_the_library_saves_today(options, tmp_path):
    source, texts = models.write_today(tmp_path / "saved", **options), [text[:500] for text in TEXTS]
    with loaded(source, tmp_path) as llm:
        assert_close(llm.embed(texts), their_embeddings(source, texts))


@pytest.mark.parametrize("side", ["right", "left"])
def test_an_earlier_versions_length_and_case(side, tmp_path):
    source = models.write_published(tmp_path / "saved", "mistral", max_seq_length=40, do_lower_case=True)
    models.update_json(source / "tokenizer_config.json", truncation_side=side)
    texts = [*TEXTS, "".join(TEXTS) * 5]
    with loaded(source, tmp_path) as llm:
        assert_close(llm.embed(texts), their_embeddings(source, texts))


def test_an_end_token_that_only_the_tokenizers_settings_ask_for_is_pooled(tmp_path):
    source, path = models.write_published(tmp_path / "saved", "mistral"), tmp_path / "saved/tokenizer.json"
    tokenizer, marks = Tokenizer.from_file(str(path)), [("<s>", models.BOS), ("</s>", models.EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    tokenizer.save(str(path))
    as_trained = their_embeddings(source)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=marks)
    tokenizer.save(str(path))
    models.update_json(source / "tokenizer_config.json", add_eos_token=True, tokenizer_class="LlamaTokenizer")
    with loaded(source, tmp_path) as llm:
        assert_close(llm.embed(TEXTS), as_trained)


def test_an_embedding_adapter(embedder, tmp_path):
    model = SentenceTransformer(str(embedder.checkpoint))
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=2, init_lora_weights=False))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    with loaded(tmp_path / "adapter", tmp_path) as llm:
        assert_close(llm.embed(TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("pad", [models.PAD, models.EOS], ids=["own pad", "the end token pads"])
def test_a_reward_model_scores_chats(pad, tmp_path):
    source, chats = models.write_classifier(tmp_path / "saved", num_labels=1, pad_token_id=pad), [CHAT, CHAT * 3]
    with loaded(source, tmp_path) as llm:
        assert_close(llm.classify(chats), their_scores(source, chats))


def test_a_seq_cls_adapter_brings_its_head_to_a_model_that_generates(tmp_path):
    base = models.write_base(tmp_path / "base", tie_word_embeddings=True, pad_token_id=models.PAD)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    with loaded(tmp_path / "adapter", tmp_path) as llm:
        assert_close(llm.classify(TEXTS), their_scores(base, model=model))
        assert llm.manifest.config.labels == ("LABEL_0", "LABEL_1", "LABEL_2")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("config.json", {"is_causal": False}, "bidirectional"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map.*both directions"),
        ("1_Pooling/config.json", {"pooling_mode": "latent"}, "pooling_mode"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "default_prompt_name"),
        ("modules.json", None, "Dense"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(name, changes, reason, tmp_path):
    path = models.write_published(tmp_path, max_seq_length=40) / name
    if changes:
        models.update_json(path, **changes)
    else:
        path.write_text(path.read_text().replace("Normalize", "Dense"))
    with pytest.raises(Error, match=reason):
        open_checkpoint(str(tmp_path))


def test_a_call_of_the_wrong_kind_names_the_right_one(embedder, classifier, tmp_path):
    with closing(loaded(models.write_base(tmp_path / "base"), tmp_path)) as writer:
        for call in (writer.embed, writer.classify):
            with pytest.raises(Error, match=r"this artifact is a model that generates.*llm\.generate"):
                call(["a"])
    for subject, right, wrong in [(embedder, "embed", "classify"), (classifier, "classify", "embed")]:
        with llama_export.load(folder := subject.artifact()) as llm:
            for call in (wrong, "generate", "generate_batch", "stream", "logits"):
                with pytest.raises(Error, match=rf"llm\.{right}"):
                    getattr(llm, call)([1])
            with pytest.raises(Error, match="list of prompts"):
                getattr(llm, right)("a")
        for main, draft in [(folder, tmp_path / "a"), (tmp_path / "a", folder)]:
            with pytest.raises(Error, match=r"(?i)draft.* needs a model that generates"):
                llama_export.load(main, draft=draft)
        with pytest.raises(Error, match="package needs a model that generates"):
            package(folder, tmp_path / "out")
