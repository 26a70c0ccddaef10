"""The config.json fields that encoders and decoders share."""

from typing import Annotated

import gguf
import msgspec

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**32)]


class TransformerConfig(msgspec.Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count

    def write_dimensions(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.num_hidden_layers)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)
