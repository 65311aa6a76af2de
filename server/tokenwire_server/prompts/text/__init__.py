"""From a rendered text to ids, with only the template's own control tokens."""
