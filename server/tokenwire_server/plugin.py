"""The public interface for tokenizer backends from other packages. See docs/tokenizers.md."""

from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource, fingerprint_of

__all__ = ["StartupError", "Tokenizer", "TokenizerSource", "fingerprint_of"]
