"""The public interface for other packages' tokenizer backends. See docs/tokenizer-plugins.md."""

from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource, fingerprint_of

__all__ = ["StartupError", "Tokenizer", "TokenizerSource", "fingerprint_of"]
