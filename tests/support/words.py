"""A tokenizer for the tiny models, whose words are `w0` to `w95`."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def word_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)
