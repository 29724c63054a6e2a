from functools import cache
from types import SimpleNamespace

import pytest

import llama_export
from tests.pooling import models

LABELS = {0: "bad", 1: "fair", 2: "good"}


def _subject(checkpoint, factory):
    @cache
    def artifact(target="cpu", **options):
        folder = factory.mktemp(target) / "model"
        return llama_export.export(checkpoint, folder, target, max_context=models.CONTEXT, **options)

    return SimpleNamespace(checkpoint=checkpoint, artifact=artifact)


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return _subject(models.write_published(tmp_path_factory.mktemp("embedder")), tmp_path_factory)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return _subject(models.write_classifier(tmp_path_factory.mktemp("classifier"), id2label=LABELS), tmp_path_factory)


@pytest.fixture(params=["embedder", "classifier"])
def either(request):
    return request.getfixturevalue(request.param)
