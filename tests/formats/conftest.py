from tests.support.prompts import fewer_collections

__all__ = ["fewer_collections"]
