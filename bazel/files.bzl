"""Rules that make files with no shell, which Windows lacks."""

def _text_file(ctx):
    ctx.actions.write(ctx.outputs.out, "".join([line + "\n" for line in ctx.attr.lines]))

text_file = rule(_text_file, attrs = {"lines": attr.string_list(), "out": attr.output(mandatory = True)})

def _tree(ctx):
    links = []
    for target, folder in ctx.attr.libraries.items():
        for file in target.files.to_list():
            if file.extension in ("so", "dll"):
                links.append(ctx.actions.declare_file("/".join([part for part in (ctx.label.name, folder, file.basename) if part])))
                ctx.actions.symlink(output = links[-1], target_file = file)
    return DefaultInfo(files = depset(links))

tree = rule(_tree, doc = "Puts each library into a folder under the target's name.", attrs = {"libraries": attr.label_keyed_string_dict()})
