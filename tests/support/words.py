"""Tokenizers for the tiny models."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def word_tokenizer():
    """Its words are `w0` to `w95`."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def letter_tokenizer():
    letters = Tokenizer(models.BPE({chr(32 + index): index for index in range(96)}, []))
    letters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters)
