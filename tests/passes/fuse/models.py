"""Tiny transformers, batches with each kind of mask, and a pass that reads their attention ops."""

import torch
import transformers

from spmd.ir.attention import attention, attention_nodes, spec_of

VOCABULARY = 32


def config(family, width=16, **options):
    sizes = {"hidden_size": width, "num_attention_heads": 4, "num_hidden_layers": 2}
    if family == "T5":
        sizes = {"d_model": width, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 4}
        sizes |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
    elif family == "GPT2":
        sizes |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    elif family == "Bert":
        sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        sizes |= {"intermediate_size": 16}
    else:
        sizes |= {
            "num_key_value_heads": 2,
            "intermediate_size": 16,
        }
        sizes["head_dim"] = width // options.get("num_attention_heads", 4)
    sizes |= {"vocab_size": VOCABULARY, "use_cache": False, "bos_token_id": 1, "eos_token_id": 1}
    family = {"Gemma3": "Gemma3Text"}.get(family, family)
    return getattr(transformers, f"{family}Config")(**sizes | options)


def model(family, **options):
    heads = {"GPT2": "LMHeadModel", "Bert": "ForMaskedLM", "T5": "ForConditionalGeneration"}
    torch.manual_seed(0)
    made = getattr(transformers, family + heads.get(family, "ForCausalLM"))
    return made(config(family, initializer_range=0.3, **options)).train()


def batch(kind, seed, length=8, rows=2):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
    places, cuts = torch.arange(length), torch.randint(1, length, (rows, 1), generator=generator)
    return {"input_ids": ids} | {
        "plain": {},
        "right": {"attention_mask": (places < cuts).long()},
        "left": {"attention_mask": (places >= cuts).long()},
        "holes": {"attention_mask": ids % 2},
        "packed": {"position_ids": torch.where(places < cuts, places, places - cuts)},
    }[kind]


def train(model, opt, inputs):
    """Every position counts, padded or not."""
    extra = {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    loss = model(**inputs, **extra).logits.sin().mean()
    loss.backward()
    opt.step()
    opt.zero_grad()
    return loss


class Seen(list):
    """A pass that notes each forward op: its kernel, its keys' heads, and its mask in words."""

    def __call__(self, gm, context):
        for node in attention_nodes(gm.graph):
            if node.target is attention:
                spec = spec_of(node)
                parts = [name for name in spec._fields[:3] if getattr(spec, name) is not None]
                heads = node.args[1].meta["val"].shape[1]
                self.append((spec.kernel, heads, spec.left, spec.right, *parts))

    __hash__ = object.__hash__
