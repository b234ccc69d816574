"""Each mistake of wiring is named at its place, and is not found in what only resembles it."""

import pytest

import actlab

torch = pytest.importorskip("torch")
cases = pytest.importorskip("wiring_cases")

KINDS = {kind for _, kind, _ in cases.MISWIRED}
MISWIRED = {case.__name__: (case, kind, site) for case, kind, site in cases.MISWIRED}


@pytest.mark.parametrize("name", MISWIRED)
def test_a_mistake_is_named_first_and_its_fixed_form_is_not(name):
    case, kind, site = MISWIRED[name]
    broken, fixed = (actlab.probe(case, args={"broken": broken}) for broken in (True, False))
    assert (broken.findings[0].kind, broken.findings[0].site) == (kind, site)
    assert fixed.healthy and KINDS.isdisjoint(each.kind for each in fixed.findings)


@pytest.mark.parametrize("case", cases.LOOKALIKES, ids=lambda case: case.__name__)
def test_a_lookalike_is_healthy(case):
    result = actlab.probe(case)
    assert result.healthy and KINDS.isdisjoint(each.kind for each in result.findings)


@pytest.mark.parametrize("sign", ["padding", "labels", "mask", "lengths", "a target for each"])
def test_the_batch_tells_a_forgotten_batch_first_from_a_time_first_model(sign):
    forgotten, sound = (actlab.probe(cases.tagger, args={"sign": sign, "is_time_first": each}) for each in (0, 1))
    assert (forgotten.findings[0].kind, forgotten.findings[0].site) == ("mixed_samples", "gru")
    assert sound.healthy and not sound.stacks[0].notes


def test_a_note_says_how_a_batch_that_tells_nothing_was_read():
    unsure, plain = (actlab.probe(cases.tagger, args={"sign": None, "batch_first": each}) for each in (False, True))
    assert unsure.healthy and "24 steps of 12 samples" in unsure.stacks[0].notes[0]
    assert not plain.stacks[0].notes


def test_a_logged_number_costs_no_further_pass(capsys):
    def total(main, size, _):
        print(size.item())
        return main + 0.1 * size

    actlab.probe(lambda: cases.with_a_penalty(lambda main, size, _: print("pass") or main + 0.1 * size))
    passes = len(capsys.readouterr().out.split())
    assert actlab.probe(lambda: cases.with_a_penalty(total)).healthy
    assert len(capsys.readouterr().out.split()) == passes


def test_one_set_with_one_answer_is_a_batch_of_one():
    pool = cases.Part(lambda _, h: h.sum(0))
    model = torch.nn.Sequential(cases.mlp(3, 16, 16), pool, cases.mlp(16, 16, 1))
    result = actlab.probe(model, torch.randn(10, 3), loss=lambda answer: (answer - 1).square().sum())
    assert result.healthy is None and not result.findings


def test_a_vae_that_draws_several_codes_leaks_no_label():
    def forward(self, x):
        logits = self.decoder(self.encoder(x) + torch.randn(5, len(x), 8))
        return -torch.distributions.Bernoulli(logits=logits).log_prob(x).mean()

    digits = torch.tensor(pytest.importorskip("sklearn.datasets").load_digits().data[:64] / 16).float().round()
    model = cases.Part(forward, encoder=cases.mlp(64, 64, 8), decoder=cases.mlp(8, 64, 64))
    assert actlab.probe(model, digits).healthy


def test_a_summary_of_rows_that_may_be_one_set_is_only_a_warning():
    result = actlab.probe(lambda: cases.with_context(lambda self, h: h + self.gate(h.mean(0)), torch.randn(64, 8)))
    assert result.healthy and [each.kind for each in result.findings] == ["mixed_samples"]


@pytest.mark.parametrize(
    ("name", "code"), [("view_in_place_of_a_transpose", "x.view(STEPS"), ("penalty_as_a_plain_number", "size.item()")]
)
def test_a_finding_gives_the_line_of_its_call(name, code):
    (finding,) = actlab.probe(MISWIRED[name][0], args={"broken": True}).findings
    number = int(finding.evidence.rstrip(".").rpartition("wiring_cases.py:")[2])
    with open(cases.__file__, encoding="utf-8") as file:
        assert code in file.readlines()[number - 1]


def test_fix_leaves_the_wiring_to_the_user():
    repair = actlab.fix(cases.tanh_on_logits, args={"broken": True})
    assert not repair.edits and repair.healthy is False
