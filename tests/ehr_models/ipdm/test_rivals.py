import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from sklearn.metrics import log_loss

from ehr_models.errors import InputError
from ehr_models.ipdm.rivals.chat import RemoteChat, parse
from ehr_models.ipdm.rivals.classic import SVM, RandomForest
from ehr_models.metrics import ClassTargets
from ehr_models.protocol import Setup
from studies.ipdm.experiments.methods import RIVALS
from tests.ehr_models.ipdm.miniature import records

CLASSES = ("low", "middle", "high")


def fitted(name, train, **changes):
    settings = {**RIVALS[name].start, "batch_size": 16} | changes
    model = RIVALS[name].build(Setup(settings=settings, train=train))
    for epoch in range(6):
        model.train_epoch(epoch)
    return model


@pytest.mark.parametrize("name", RIVALS)
def test_each_rival_learns_and_every_searched_setting_matters(name, monkeypatch):
    monkeypatch.setattr(RandomForest, "TREES", 10)
    train, valid = (records(count, features=2, seed=count, classes=CLASSES) for count in (96, 60))
    model = fitted(name, train)
    assert model.score(valid)["auroc"] > 0.8
    expected = log_loss(valid.targets.labels, model.predict(valid).clip(1e-15))
    assert model.score(valid)["loss"] == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(model.predict(valid).sum(1), 1, atol=1e-6)
    for key, domain in RIVALS[name].searched.items():
        other = {"depth": 1, "smallest_leaf": 0.4, "leaves": 2, "trees": 5}.get(key) or (
            domain[-1] if isinstance(domain, list) else domain.high
        )
        assert not np.array_equal(fitted(name, train, **{key: other}).predict(valid), model.predict(valid)), key


def test_the_svm_for_many_samples_ranks_like_the_exact_one(monkeypatch):
    train, valid = records(200), records(100, seed=1)
    exact = fitted("svm", train).predict(valid)[:, 1]
    monkeypatch.setattr(SVM, "MOST_EXACT", 100)
    monkeypatch.setattr(SVM, "LANDMARKS", 80)
    assert 0.95 < np.corrcoef(exact, fitted("svm", train).predict(valid)[:, 1])[0, 1] < 1


@pytest.mark.parametrize(("answer", "place"), [("ER+", 0), ("er-", 1), ("ER", None), ("", None), ('"Grade 1".', 2)])
def test_marks_that_belong_to_a_class_name_count(answer, place):
    assert parse(answer, ("ER+", "ER-", "grade 1")) == place


def test_no_answer_is_wrong_for_either_class():
    scores = ClassTargets(np.array([0, 1, 0, 1]), ("no", "yes")).scores(np.array([[0, 0], [0, 0], [1, 0], [0, 1.0]]))
    assert [scores[name] for name in ("accuracy", "sensitivity", "specificity")] == [0.5] * 3


@contextmanager
def endpoint(answer):
    """A chat server on loopback. `answer` maps a question to a status, a text and headers."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            chat = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append((self.path, self.headers["Authorization"], chat))
            status, text, headers = answer(chat["messages"][0]["content"])
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", asked
        server.shutdown()


def remote(url, train, seed=0):
    return RemoteChat(url, Setup(settings={"chat_model": "m", "stem": "patient will"}, train=train, seed=seed))


def test_an_endpoint_gets_each_record_with_its_own_key_and_no_proxy_does(monkeypatch, train, valid):
    def doctor(question):
        rate = float(question.partition("heart rate is ")[2].partition(",")[0])
        return 200, "Die." if rate > 100 else "live" if rate < 80 else "Hard to say", {}

    with endpoint(doctor) as (url, asked), endpoint(doctor) as (proxy, proxied):
        for name, value in {
            "EHR_CHAT_API_KEY": "ours",
            "OPENAI_API_KEY": "theirs",
            "http_proxy": proxy,
            "no_proxy": "",
        }.items():
            monkeypatch.setenv(name, value)
        answers = remote(url, train, seed=1).predict(valid)
    rates = valid.values[:, 0].round(1)
    np.testing.assert_array_equal(answers, np.stack([rates < 80, rates.round() > 100], 1))
    assert len(asked) == len(answers) and not proxied
    assert {(path, key) for path, key, _ in asked} == {("/v1/chat/completions", "Bearer ours")}
    assert asked[0][2]["messages"][0]["content"].endswith(": die, live.")


@pytest.mark.parametrize("status", [307, 401])
def test_a_refusal_or_a_redirect_ends_it_after_one_record(train, valid, status):
    with (
        endpoint(lambda question: (200, "live", {})) as (elsewhere, redirected),
        endpoint(lambda question: (status, question, {"Location": elsewhere})) as (url, asked),
        pytest.raises(InputError, match=f"status {status}") as refusal,
    ):
        remote(url, train).predict(valid)
    assert len(asked) == 1 and not redirected and "heart rate" not in str(refusal.value)
