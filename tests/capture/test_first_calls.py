"""Libraries' one-off work in a first call."""

import warnings

from tests import oracle
from tests.modes import mixtures


def _step(model, opt, batch):
    out = model(**batch, output_hidden_states=True, output_router_logits=True)
    loss = out.loss + sum(each.square().mean() for each in out.hidden_states + out.router_logits)
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss, len(out.hidden_states), len(out.router_logits)


def test_transformers_installs_its_hooks_on_a_fresh_model(ranks):
    def job():
        warnings.simplefilter("ignore")
        build = mixtures.in_turn("mixtral", lambda model: oracle.with_sgd(model, momentum=0))
        for name, calls in (("replicate", 2), ("fully_shard", 1), ("default", 1)):
            mode = oracle.MODES[name]()
            oracle.check(_step, build, mixtures.tokens, mode=mode, calls=calls, tol=2e-6)

    ranks(2).run(job, deadline=60)
