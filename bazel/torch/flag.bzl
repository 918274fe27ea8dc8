"""The flag --torch."""

def _choice(ctx):
    if ctx.build_setting_value not in ctx.attr.values:
        fail("--torch must be one of %s, not %s" % (", ".join(ctx.attr.values), ctx.build_setting_value))

choice = rule(_choice, build_setting = config.string(flag = True), attrs = {"values": attr.string_list()})
