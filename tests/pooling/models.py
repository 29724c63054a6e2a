"""Tiny models that embed and classify, as their own libraries save them, and those libraries' results."""

import json

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.checkpoints import tiny_model

BOS, EOS, PAD, CONTEXT = 256, 257, 258, 640
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
PROMPTS = {"query": "Instruct: find it\nQuery:", "document": ""}
_WORDS = "Lamp keeper wrote  down the WEATHER, 東京 every morning. "
TEXTS = [(_WORDS[length % 7 :] * 20)[:length] for length in (70, 1, 540, 3, 17, 260, 9, 33, 2, 128)]
CHAT = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}]


def write_base(folder, family="llama", surround="<s> $A </s>", template=None, **overrides):
    """A model that generates, with a token for each byte."""
    tiny_model(family, **{"vocab_size": 259, "head_dim": 16, **overrides}).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing(surround, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def update_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def write_published(folder, family="qwen3", **settings):
    """The files of earlier versions, laid out as Qwen3-Embedding's and e5-mistral's are: no head, and a last EOS."""
    write_base(folder, family, "$A </s>", TEMPLATE, tie_word_embeddings=family == "qwen3")
    config = (folder / "config.json").read_text()
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    if family == "qwen3":  # it still calls itself Qwen3ForCausalLM
        (folder / "config.json").write_text(config)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    flags = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64, **flags, "include_prompt": True})
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS, "default_prompt_name": None})
    if settings:
        write_json(folder / "sentence_bert_config.json", settings)
    return folder


def write_today(folder, modes="mean", normalize=True, include_prompt=True, template=None, longest=300, **options):
    transformer = Transformer(str(write_base(folder.with_name("base"), template=template)), max_seq_length=longest)
    modules = [transformer, Pooling(64, modes, include_prompt), *[Normalize()] * normalize]
    SentenceTransformer(modules=modules, prompts=PROMPTS, **options).save(str(folder), create_model_card=False)
    return folder


def their_embeddings(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


def write_classifier(folder, **settings):
    torch.manual_seed(0)
    write_base(folder, surround="<s> $A", template=TEMPLATE)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, **{"pad_token_id": PAD} | settings)
    model.score.weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def their_scores(folder, prompts=TEXTS, model=None):
    """Of one padded batch."""
    model = model or transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token_id = model.config.pad_token_id
    if isinstance(prompts[0], str):
        return model(**tokenizer(prompts, padding=True, return_tensors="pt")).logits.numpy()
    return model(**tokenizer.apply_chat_template(prompts, padding=True, return_tensors="pt")).logits.numpy()


def assert_close(ours, theirs):
    assert ours.dtype == np.float32 and ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() < 1e-4
