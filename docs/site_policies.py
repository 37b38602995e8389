"""A Griffe extension that shows a class from `build_tf_policy` as a class, though its source is an assignment."""

import ast

import griffe


class Policies(griffe.Extension):
    """Such a class is known by the `Name.__doc__ = "..."` after it. Its bases are its mixins and `Policy`."""

    def on_module_members(self, *, node: ast.AST, mod: griffe.Module, agent: griffe.Visitor, **_: object) -> None:
        values = {
            ast.unparse(each.target if isinstance(each, ast.AnnAssign) else each.targets[0]): each.value
            for each in ast.iter_child_nodes(node)
            if isinstance(each, ast.Assign | ast.AnnAssign)
        }
        for target, text in values.items():
            if (name := target.removesuffix(".__doc__")) == target:
                continue
            mixins = [each for word in values[name].keywords if word.arg == "mixins" for each in word.value.elts]
            bases = [griffe.get_expression(each, mod) for each in mixins]
            docstring = griffe.Docstring(ast.literal_eval(text), lineno=text.lineno, parser=agent.docstring_parser)
            mod.set_member(name, griffe.Class(name, docstring=docstring, bases=[*bases, "tfrl.policy.policy.Policy"]))
