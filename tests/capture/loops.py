"""Training loops that must give the plain result. Each takes `check` with a mode bound to it."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

from tests.oracle import Counting, mlp, randn, regression, train, with_adamw, with_sgd

LOOPS = {}


def loop(fn):
    LOOPS[fn.__name__] = fn
    return fn


def _warm_up_then_decay(step):
    if step < 100:
        return float(step + 1) / float(max(1, 100))
    return max(0.0, 0.5 * (1.0 + math.cos(math.pi * step / 1000)))


SCHEDULERS = {
    "one_cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=40),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 40),
    "lambda": lambda opt: lr_scheduler.LambdaLR(opt, _warm_up_then_decay),
    "exponential": lambda opt: lr_scheduler.ExponentialLR(opt, 0.8),
}


def _scheduled(with_optimizer, kind):
    model, opt = with_optimizer()
    return model, opt, SCHEDULERS[kind](opt)


@loop
def scheduler_outside_causes_no_recompile(check):
    for with_optimizer in (with_sgd, with_adamw):
        backend = Counting()
        check(
            lambda model, opt, scheduler, x, y: train(model, opt, x, y),
            lambda: _scheduled(with_optimizer, "one_cycle"),  # noqa: B023
            between=lambda call, model, opt, scheduler: scheduler.step(),
            backend=backend,
        )
        assert backend.count == 1


@loop
def scheduler_inside_causes_no_recompile(check):
    def step(model, opt, scheduler, x, y):
        loss = train(model, opt, x, y)
        scheduler.step()
        return loss, scheduler.get_last_lr()

    for kind in SCHEDULERS:
        backend = Counting()
        check(step, lambda: _scheduled(with_adamw, kind), backend=backend, calls=6)  # noqa: B023
        assert backend.count == 1, kind


@loop
def accumulation_inside_the_step(check):
    def step(model, opt, batches):
        for x, y in batches:
            (F.mse_loss(model(x), y) / len(batches)).backward()
        opt.step()
        opt.zero_grad()

    check(step, batch=lambda call, rank: ([regression(3 * call + i, rank) for i in range(3)],))


@loop
def accumulation_across_calls(check):
    def step(model, opt, x, y, update):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        if update:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
            opt.zero_grad()
        return loss

    check(step, batch=lambda call, rank: (*regression(call, rank), call % 3 == 2), calls=9)


@loop
def accumulation_where_gradients_and_activations_share_a_shape(check):
    def step(model, opt, x, y, update):
        model(x).square().mean().backward()
        if update:
            opt.step()
            opt.zero_grad()

    def build():
        torch.manual_seed(0)
        layers = [nn.LayerNorm(6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6)]
        return with_sgd(nn.Sequential(*layers).double())

    check(step, build, lambda call, rank: (*regression(call, rank, 6), call == 2), calls=3)


@loop
def accumulation_by_a_step_number(check):
    def step(model, opt, x, y, number):
        F.mse_loss(model(x), y).backward()
        if number % 2:
            opt.step()
            opt.zero_grad()

    backend = Counting()
    check(step, batch=lambda c, rank: (*regression(c, rank), c), calls=10, backend=backend)
    assert backend.count <= 3


@loop
def zero_grad_first_or_in_place(check):
    def step(model, opt, x, y, first, set_to_none):
        if first:
            opt.zero_grad(set_to_none)
        F.mse_loss(model(x), y).backward()
        opt.step()
        if not first:
            opt.zero_grad(set_to_none)

    for options in [(True, True), (True, False), (False, False)]:
        check(step, batch=lambda call, rank: (*regression(call, rank), *options))  # noqa: B023


@loop
def clipping_by_value_and_returning_the_norm(check):
    def step(model, opt, x, y):
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        largest = nn.utils.clip_grad_norm_(model.parameters(), 0.05, norm_type=math.inf)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        opt.step()
        opt.zero_grad()
        return {"largest": largest, "norm": norm}

    check(step)


@loop
def no_optimizer_and_gradients_returned(check):
    def step(model, x, y):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        return [p.grad for p in model.parameters()]

    check(step, lambda: (mlp(),), calls=3)


@loop
def ema_copy(check):
    def step(model, opt, ema, x, y):
        loss = train(model, opt, x, y)
        with torch.no_grad():
            for average, p in zip(ema.parameters(), model.parameters(), strict=True):
                average.lerp_(p, 0.1)
        return loss

    check(step, lambda: (*with_sgd(), mlp().requires_grad_(False)))


@loop
def torchs_averaged_model(check):
    def build():
        model, opt = with_sgd()
        return model, opt, swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.9))

    def step(model, opt, ema, x, y):
        train(model, opt, x, y)
        ema.update_parameters(model)

    check(step, build)


@loop
def gan(check):
    def step(generator, g_opt, critic, c_opt, noise, real):
        fake = generator(noise)
        c_opt.zero_grad()
        c_loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
        c_loss.backward()
        c_opt.step()
        g_opt.zero_grad()
        g_loss = F.softplus(-critic(fake)).mean()
        g_loss.backward()
        g_opt.step()
        return c_loss, g_loss

    check(step, lambda: (*with_sgd(), *with_adamw(mlp(1, inputs=3, outputs=1))))


@loop
def distillation(check):
    def step(student, opt, teacher, x, y):
        with torch.no_grad():
            target = teacher(x).softmax(-1)
        loss = F.kl_div(student(x).log_softmax(-1), target, reduction="batchmean")
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    check(step, lambda: (*with_sgd(), mlp(1)))


@loop
def autocast(check):
    def step(model, opt, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(model(x.float()), y.float())
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    check(step, lambda: with_sgd(mlp().float()), tol=2**-7)


@loop
def bfloat16_parameters(check):
    def step(model, opt, x, y):
        return train(model, opt, x.bfloat16(), y.bfloat16())

    check(step, lambda: with_sgd(mlp().bfloat16()), tol=2**-6)
    check(step, lambda: with_adamw(mlp().bfloat16()), tol=2**-6)


@loop
def activation_checkpointing(check):
    def step(model, opt, x, y, reentrant):
        hidden = checkpoint(model[1:], model[0](x), use_reentrant=reentrant)
        F.mse_loss(hidden, y).backward()
        opt.step()
        opt.zero_grad()

    for reentrant in (True, False):
        check(step, batch=lambda call, rank: (*regression(call, rank), reentrant))  # noqa: B023


class _ScaledSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, scale):
        ctx.save_for_backward(weight)
        ctx.scale = scale
        return weight.sign() * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale * (1 - ctx.saved_tensors[0].tanh() ** 2), None


@loop
def custom_autograd_function(check):
    def step(model, opt, x, y):
        hidden = F.linear(x, _ScaledSign.apply(model[0].weight, 0.3), model[0].bias)
        F.mse_loss(model[2](hidden), y).backward()
        opt.step()
        opt.zero_grad()

    check(step)


@loop
def module_and_tensor_hooks(check):
    def build():
        model, opt = with_sgd()
        model[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        model[1].register_forward_hook(lambda module, args, output: output + 1)
        model[2].register_full_backward_hook(lambda module, into, out: (into[0] * 3,))
        model[0].weight.register_hook(lambda grad: grad * 0.5)
        return model, opt

    def step(model, opt, x, y):
        output = model(x)
        output.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        F.mse_loss(output, y).backward()
        opt.step()
        opt.zero_grad()

    check(step, build)


@loop
def gradient_penalty(check):
    def step(model, opt, x, y):
        x = x.clone().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        loss = F.mse_loss(output, y) + ((slope.norm(dim=1) - 1) ** 2).mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    check(step)


@loop
def unused_tied_and_frozen_parameters_in_groups(check):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3)).double()
        model[2].weight = model[0].weight
        model[3].bias.requires_grad_(False)
        model.unused = nn.Parameter(randn(0, 5))
        first, *others = model.parameters()
        groups = [{"params": [first]}, {"params": []}, {"params": others, "weight_decay": 0.1}]
        return model, torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    check(train, build)


class _Lion(torch.optim.Optimizer):
    """Counts in Python, does maths with `math`, and starts its state from the gradient."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state.update(count=0, average=p.grad.data.clone())
                state["count"] += 1
                state["average"] = 0.9 * state["average"] + 0.1 * p.grad.data
                p.data.add_(state["average"].tanh(), alpha=-group["lr"] / math.sqrt(state["count"]))


@loop
def users_own_optimizer(check):
    def build():
        model = mlp()
        return model, _Lion(model.parameters(), 0.1)

    backend = Counting()
    check(train, build, backend=backend)
    assert backend.count == 1


@loop
def batch_norm_called_twice(check):
    def build():
        model = mlp()
        model.insert(1, nn.BatchNorm1d(7).double())
        return with_sgd(model)

    def step(model, opt, x, y):
        (F.mse_loss(model(x), y) + model(x + 1).mean()).backward()
        opt.step()
        opt.zero_grad()

    check(step, build, between=lambda call, model, opt: model.train(call != 2))


@loop
def loading_state_between_calls(check):
    saved = {}

    def between(call, model, opt):
        if call == 1:
            saved[model] = copy.deepcopy((model.state_dict(), opt.state_dict()))
        if call == 3:
            model.load_state_dict(saved[model][0])
            opt.load_state_dict(saved[model][1])

    backend = Counting()
    check(train, with_adamw, between=between, calls=6, backend=backend)
    assert backend.count == 1


@loop
def freezing_and_new_groups_between_calls(check):
    def build():
        model = mlp()
        model[0].requires_grad_(False)
        return model, torch.optim.AdamW(model[2].parameters(), lr=0.01)

    def between(call, model, opt):
        if call == 1:
            model[0].requires_grad_(True)
            opt.add_param_group({"params": model[0].parameters(), "lr": 0.1})
        if call == 3:
            model[2].weight.requires_grad_(False)

    check(train, build, between=between, calls=6)


@loop
def hooks_added_and_removed_between_calls(check):
    handles = {}

    def between(call, model, opt):
        if call == 1:
            handles[model] = model[1].register_forward_hook(lambda m, args, output: output * 2)
        if call == 2:
            model[2].weight.register_hook(lambda grad: -grad)
        if call == 3:
            handles[model].remove()

    check(between=between)


class _Tempered(nn.Sequential):
    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.temperature


@loop
def python_attributes_read_and_written(check):
    def build():
        model = _Tempered(*mlp())
        model.calls, model.temperature = 0, 1.0
        return with_sgd(model)

    def between(call, model, opt):
        model.temperature += 0.5

    backend = Counting()
    model, _ = check(train, build, between=between, calls=6, backend=backend)
    assert model.calls == 6
    assert backend.count <= 2


@loop
def item_and_a_changing_number(check):
    def step(model, opt, x, y, weight):
        loss = F.mse_loss(model(x), y) * weight
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.item(), 2 * float(loss.detach())

    backend = Counting()
    check(step, batch=lambda call, rank: (*regression(call, rank), 1 / (1 + call)), backend=backend)
    assert backend.count == 1


@loop
def a_short_last_batch(check):
    check(batch=lambda call, rank: regression(call, rank, rows=[4, 4, 3 - rank, 4, 1][call]))


@loop
def rows_that_always_change(check):
    backend = Counting()
    check(batch=lambda c, rank: regression(c, rank, rows=2 + c + rank), calls=8, backend=backend)
    assert backend.count <= 2


@loop
def shapes_that_depend_on_data(check):
    def step(model, opt, x, y):
        keep = y[:, 0] > -0.5
        rows = keep.nonzero().squeeze(1)
        loss = (model(x[keep]) - y[rows]).square().sum() / (keep.sum() + 1)
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss

    check(step)
