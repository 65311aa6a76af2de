"""Templates for ways of writing a call that no installable template has."""

_START = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
)
_END = "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"

UNQUOTED = (
    _START + "{% if m.tool_calls %}[{% for call in m.tool_calls %}{{ call.function.name }}("
    "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}"
    "{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]"
    "{% endif %}" + _END
)


def _nested(member, item, argument, between=""):
    def around(tags, value):
        opener, closer = (tag.replace("KEY", "{{ key }}") for tag in tags)
        return f"{opener}{{{{ tags({value}) }}}}{closer}{{{{ {between!r} }}}}"

    line = f"{{{{ {between!r} }}}}"
    return (
        "{% macro tags(value) %}{% if value is mapping %}" + line
        + "{% for key, member in value.items() %}" + around(member, "member") + "{% endfor %}"
        "{% elif value is string %}{{ value }}{% elif value is iterable %}" + line
        + "{% for item in value %}" + around(item, "item") + "{% endfor %}"
        "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}" + _START
        + '{% for call in m.tool_calls %}<use tool="{{ call.function.name }}">' + line
        + "{% for key, value in call.function.arguments.items() %}" + around(argument, "value")
        + "{% endfor %}</use>{% endfor %}" + _END
    )  # fmt: skip


_BY_KEY = ("<KEY>", "</KEY>")
XML = _nested(_BY_KEY, ("<li>", "</li>"), _BY_KEY)
XML_ON_LINES = _nested(
    ('<field name="KEY">', "</field>"),
    ("<entry>", "</entry>"),
    ('<arg name="KEY">', "</arg>"),
    "\n",
)
