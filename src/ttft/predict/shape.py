"""A model's architecture, and the work and memory that follow from it."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Shape:
    """The fields are the columns of `data/models.csv`. A count that does not apply is 0."""

    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int  # With latent attention, it includes `rope_head_dim`.
    v_head_dim: int
    dense_layers: int
    ffn: int
    vocab: int
    tied_embeddings: int = 0
    experts: int = 0
    active_experts: int = 0
    shared_experts: int = 0
    expert_ffn: int = 0
    kv_lora_rank: int = 0
    q_lora_rank: int = 0
    rope_head_dim: int = 0
    sliding_window: int = 0
    sliding_layers: int = 0
    # What a file or a config says of its own weights.
    precision: str | None = None
    file_bytes: int | None = None

    @cached_property
    def params_per_expert(self) -> int:
        """Of one expert in every layer that has them."""
        return 3 * self.hidden * self.expert_ffn * (self.layers - self.dense_layers)

    @cached_property
    def always_active_params(self) -> int:
        """Attention, dense layers, routers and shared experts."""
        routers = self.hidden * self.experts * (self.layers - self.dense_layers)
        dense = 3 * self.hidden * self.ffn * self.dense_layers
        shared = self.shared_experts * self.params_per_expert
        return self._attention_params * self.layers + dense + routers + shared

    @property
    def active_params(self) -> int:
        """Applied to each token, without the embedding and the output head."""
        return self.always_active_params + self.active_experts * self.params_per_expert

    @property
    def head_params(self) -> int:
        return self.vocab * self.hidden

    @property
    def params(self) -> int:
        embeddings = self.head_params * (1 if self.tied_embeddings else 2)
        return self.always_active_params + self.experts * self.params_per_expert + embeddings

    @property
    def kv_values(self) -> int:
        """That one layer keeps of one token."""
        if self.kv_lora_rank:
            return self.kv_lora_rank + self.rope_head_dim
        return self.kv_heads * (self.head_dim + self.v_head_dim)

    @property
    def pair_flops(self) -> int:
        """For one token to attend to another, in one layer."""
        return 2 * self.heads * (self.head_dim + self.v_head_dim)

    def layer_tokens(self, tokens: float) -> float:
        """Tokens of a sequence that are kept, summed over the layers."""
        windowed = self.sliding_layers * min(tokens, self.sliding_window)
        return (self.layers - self.sliding_layers) * tokens + windowed

    def layer_pairs(self, tokens: float) -> float:
        """Each token with each that it attends to, summed over the layers."""
        inside = min(tokens, self.sliding_window)
        windowed = self.sliding_layers * inside * (tokens - inside / 2)
        return (self.layers - self.sliding_layers) * tokens**2 / 2 + windowed

    @property
    def _attention_params(self) -> int:
        query_width, output = self.heads * self.head_dim, self.heads * self.v_head_dim * self.hidden
        if not self.kv_lora_rank:
            return self.hidden * (query_width + self.kv_values) + output
        rank = self.q_lora_rank
        query = rank * (self.hidden + query_width) if rank else self.hidden * query_width
        unpacked = self.heads * (self.head_dim - self.rope_head_dim + self.v_head_dim)
        return query + self.hidden * self.kv_values + self.kv_lora_rank * unpacked + output
