"""Streams tokens through the detokenizer, and has a SentencePiece tokenizer with byte fallback to do it with."""

from transformers import LlamaTokenizer

from kvboost_triton.text.detokenizer import Decoder, Detokenizer

_pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
SENTENCEPIECE = LlamaTokenizer(
    vocab={piece: index for index, piece in enumerate(_pieces)}, merges=[("▁", "a"), ("a", "b")]
)


def streamed(tokenizer, tokens, stop=(), continues=False):
    text = Detokenizer(Decoder(tokenizer), stop, continues)
    pieces = []
    for token in tokens:
        if not text.stopped:
            pieces.append(text.add(token))
    return [*pieces, text.finish()]
