"""How each family writes thinking and tool calls, as data. `derive` learns it from a template."""
