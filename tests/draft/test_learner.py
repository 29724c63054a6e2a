from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

import llama_export
from llama_export.backends.protocol import Segment, Step
from llama_export.draft.answers import Answers
from llama_export.draft.learner import Learner
from llama_export.draft.muon import Muon
from llama_export.draft.network import Network, head_config
from llama_torch.config import Config
from tests.checkpoints import relative_error
from tests.draft.heads import eager


def test_the_stored_head_guesses_one_at_a_time_what_training_guesses_all_at_once():
    torch.manual_seed(0)
    config = replace(head_config(Config(50, 32, 64, 1, 1, 1, 32, 64)), draft_vocab_size=16)
    table, tokens, states = torch.randn(50, 32), torch.randint(50, (2, 12)), torch.randn(2, 12, 32) * torch.rand(32)
    network = Network(config, table, table[:16], torch.arange(16), torch.randn(99, 32) * torch.rand(32))
    with torch.no_grad():
        for weight in (network.block.attention.out.weight, network.block.mlp.down.weight):
            weight *= 10  # they start too small to show a fault
        expected = [guess[0] @ network.outputs.T for guess in network(tokens, states, [2, 1, 1])]
    backend, last = eager(config, network.weights()), 6
    segment, given = Segment(0, 0, tokens[0, : last + 1].tolist()), np.pad(states[0, : last + 1], [(0, 0), (0, 128)])
    for logits in expected:
        output = backend.step(Step([segment], hidden=True, states=given))
        assert relative_error(output.logits[0], logits[last].numpy()) < 2e-2  # the weights are stored in bf16
        segment, given = (
            Segment(0, segment.end, [int(tokens[0, segment.end])]),
            np.pad(output.hidden, [(0, 0), (32, 0)]),
        )


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_the_optimizer_moves_a_matrix_as_pytorchs_muon_does(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.full(shape, 0.1, requires_grad=True) for _ in range(2))
    optimizer, oracle = Muon([ours], torch.float32), torch.optim.Muon([theirs], 0.5, 0.1, momentum=0.9, ns_steps=4)
    for gradient in torch.randn(3, *shape):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        optimizer.step(0.5)
        oracle.step()
    assert relative_error(ours.detach().numpy(), theirs.detach().numpy()) < 0.05  # theirs computes in bf16


@pytest.fixture(scope="module")
def llm(tiny):
    with llama_export.load(tiny[0], threads=1, max_batch=16) as llm:
        yield llm


def recorded(llm, prompts, temperature=0, most_bytes=1 << 22):
    answers = Answers(64, most_bytes)
    answers.record(llm, iter(prompts), temperature, lambda: True)
    return answers


def test_answers_hold_the_state_and_the_odds_that_each_token_came_from(llm, tiny):
    answers = recorded(llm, [prompt := [1, 40, 41]], temperature=0.7)
    tokens = answers.tokens[: answers.size].tolist()
    with torch.no_grad():
        output = tiny[1](torch.tensor([prompt + tokens[:-1]]), output_hidden_states=True)
    states, logits = output.hidden_states[-1][0, 2:].numpy(), output.logits[0, 2:]
    assert relative_error(answers.states[: answers.size].astype(np.float32), states) < 1e-2
    ids = torch.from_numpy(answers.likeliest[: answers.size]).long()
    assert torch.allclose(logits.gather(1, ids).sort().values, logits.topk(12).values.flip(1), atol=1e-4)
    assert np.allclose(answers.chances[: answers.size], logits.gather(1, ids).softmax(-1), atol=2e-3)


def test_answering_ends_when_its_memory_is_full(llm):
    answers = recorded(llm, ([1, 3 + index % 200] for index in count()), most_bytes=100_000)
    arrays = [value for value in vars(answers).values() if isinstance(value, np.ndarray)]
    assert answers.full and sum(array.nbytes for array in arrays) <= 100_000
    assert len(llm.generate([1, 3], max_new_tokens=3, ignore_eos=True).token_ids) == 3 and not llm.loop.running


def test_a_head_learns_the_answers_that_it_is_shown(llm, tiny):
    """A random model has no habits that would carry over to other answers."""
    answers = recorded(llm, [[1, token] for token in range(3, 7)])
    tables = tiny[1].model.embed_tokens.weight.detach(), tiny[1].lm_head.weight.detach()
    learner = Learner(head_config(llm.manifest.config), answers, *tables, torch.device("cpu"))
    before = learner.first_guesses(answers)
    for step in range(30):
        learner.step(step / 30)
    assert before < 0.05 and learner.first_guesses(answers) > 0.2
