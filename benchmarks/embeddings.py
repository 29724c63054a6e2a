"""Embedding texts of mixed length at int8, beside sentence-transformers on the same model and cores."""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

import llama_export
from benchmarks.peers.setup import HOME, ROOT
from llama_export.backends.host import default_threads

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def mixed_texts(count: int) -> list[str]:
    """Runs of the manual's prose, from a short query to a passage. Export calibrates on other text."""
    pages = (path.read_text("utf-8") for path in sorted((ROOT / "docs").glob("*.md")))
    lines = re.sub(r"```.*?```", "", "\n".join(pages), flags=re.S).splitlines()
    words = " ".join(line for line in lines if not line.startswith(("|", "#"))).split()
    random = np.random.default_rng(0)
    lengths = np.exp(random.uniform(np.log(4), np.log(160), count)).astype(int)
    starts = random.integers(len(words) - 160, size=count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def wrapped(model: str, pooling: str, folder: Path) -> Path:
    """A language model as an embedding model, saved by the library itself."""
    if not folder.exists():
        transformer = Transformer(model, max_seq_length=512)
        transformer.tokenizer.pad_token = transformer.tokenizer.eos_token
        modules = [transformer, Pooling(transformer.config.hidden_size, pooling), Normalize()]
        SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pooling", default="lasttoken", help="to wrap the model with; none if it embeds already")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=4, help="parts of the texts; the entrants take turns on each")
    parser.add_argument("--peers", nargs="*", default=["bf16:32", "bf16:8"], help="dtype:batch_size")
    parser.add_argument("--check-every", type=int, default=1, help="hold one text in this many to the library in fp32")
    parser.add_argument("--folder", type=Path, default=HOME / "embeddings", help="where the models are kept")
    options = parser.parse_args()
    home = options.folder / f"{Path(options.model).name}-{options.pooling}"
    source = (
        options.model if options.pooling == "none" else str(wrapped(options.model, options.pooling, home / "model"))
    )
    if not (artifact := home / "int8").exists():
        llama_export.export(source, artifact, "cpu", quantize="int8")

    torch.set_num_threads(threads := default_threads())
    texts, llm = mixed_texts(options.texts), llama_export.load(artifact, threads=threads)
    entrants = {"ours": llm.embed}
    for peer in options.peers:
        dtype, batch = peer.split(":")
        model = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": DTYPES[dtype]})
        entrants[peer] = lambda part, model=model, batch=int(batch): model.encode(part, batch_size=batch)
    for embed in entrants.values():
        embed(texts[:8])

    # sentence-transformers sorts a call's texts by length. Parts of the sorted texts give it the padding of one call.
    texts.sort(key=len, reverse=True)
    seconds, vectors = dict.fromkeys(entrants, 0.0), {name: {} for name in entrants}
    size = -(-len(texts) // (32 * options.turns)) * 32  # whole batches
    for start in range(0, len(texts), size):
        part = np.random.default_rng(0).permutation(np.array(texts[start : start + size], object)).tolist()
        for name, embed in entrants.items():
            started = time.perf_counter()
            vectors[name].update(zip(part, embed(part), strict=True))
            seconds[name] += time.perf_counter() - started
    tokens = [len(llm.codec.encode(text)) for text in texts]
    print(f"{len(texts):,} texts of {min(tokens)} to {max(tokens)} tokens, {sum(tokens):,} in all; {threads} threads")
    for name, taken in seconds.items():
        print(f"{name}: {taken:.1f} s, {taken / seconds['ours']:.2f} times ours", flush=True)

    checked = texts[:: options.check_every]
    exact = SentenceTransformer(source, device="cpu", model_kwargs={"dtype": torch.float32}).encode(
        checked, batch_size=8
    )
    for name, by_text in vectors.items():
        cosines = torch.cosine_similarity(
            torch.tensor(np.stack([by_text[text] for text in checked])), torch.tensor(exact)
        )
        print(f"{name}: cosine to fp32 on {len(checked):,} texts: mean {cosines.mean():.5f}, least {cosines.min():.5f}")


if __name__ == "__main__":
    main()
