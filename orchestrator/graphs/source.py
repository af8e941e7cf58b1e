"""One of Dynamo's graphs as plain Python, which runs eagerly and can be compiled again."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from . import internals, places
from .spelling import Code, Speller, Unwritable

_INFIX = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/",
    operator.floordiv: "//", operator.mod: "%", operator.matmul: "@", operator.and_: "&",
    operator.or_: "|", operator.eq: "==", operator.ne: "!=", operator.lt: "<", operator.le: "<=",
    operator.gt: ">", operator.ge: ">=",
}  # fmt: skip
# The place and the name of the argument that is a probability.
_DROPOUTS: dict[Any, tuple[int, str]] = dict.fromkeys(
    (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout), (1, "p")
) | {
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}
_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def placeholders(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


class Source:
    """`code` defines the class Graph. It takes the graph's inputs at the places in `taken`."""

    def __init__(self, module: GraphModule, device_type: str) -> None:
        self._spell, self._helpers = Speller(device_type), list[str]()
        # For each selective checkpoint, the operators that its policy has been seen to keep.
        self._kept: list[set[Any]] = []
        inputs = placeholders(module)
        for fake in (fake for fake in map(example, inputs) if isinstance(fake, Tensor)):
            if type(fake).__name__ != "FakeTensor":
                raise Unwritable(f"it takes a {type(fake).__name__}")
        self._floats = {node for node in inputs if _stands_for_a_float(node)}
        sizes = {node: text for node in inputs if (text := self._from_a_tensor(node, inputs))}
        self.taken = [place for place, node in enumerate(inputs) if node not in sizes]
        self.floats = [place for place, node in enumerate(inputs) if node in self._floats]
        self.dynamic = [_dynamic_dims(example(inputs[place])) for place in self.taken]
        lines = [f"{self._spell.value(own)} = {text}" for own, text in sizes.items() if own.users]
        lines += self._body(module, self._returning(module))
        forward = self._function("forward", ["self", *(inputs[p] for p in self.taken)], lines)
        graph = _block("class Graph(torch.nn.Module):", forward)
        self.code = "\n\n\n".join([*self._helpers, graph])

    @property
    def imports(self) -> list[str]:
        return sorted(self._spell.imports)

    def constants(self) -> str:
        """What `code` needs, and only running the graph tells."""
        kept = (sorted(map(self._spell.function, operators)) for operators in self._kept)
        return "".join(f"KEPT_{n} = [{', '.join(names)}]\n" for n, names in enumerate(kept))

    def _from_a_tensor(self, node: Node, inputs: Sequence[Node]) -> str | None:
        if not isinstance(example(node), torch.SymInt):
            return None
        for other in (other for other in inputs if isinstance(example(other), Tensor)):
            fake, name = example(other), self._spell.value(other)
            for method, amounts in (("size", fake.shape), ("stride", fake.stride())):
                for dim, amount in enumerate(amounts):
                    if str(amount) == str(example(node)):
                        return f"{name}.{method}({dim})"
        return None

    def _function(self, name: str, parameters: Sequence[Any], lines: Sequence[str]) -> list[str]:
        names = [each if isinstance(each, str) else self._spell.value(each) for each in parameters]
        if sum(map(len, names)) < 60:
            return [f"def {name}({', '.join(names)}):", *_indented(lines)]
        return [f"def {name}(", *_indented([f"{each}," for each in names]), "):", *_indented(lines)]

    def _returning(self, module: GraphModule) -> list[str]:
        return [f"return {self._spell.value(module.graph.output_node().args[0])}"]

    def _body(
        self, module: GraphModule, ending: Sequence[str], skip: Sequence[Node] = ()
    ) -> list[str]:
        """As in FX's own code, each value is deleted after its last use."""
        lines, depth, said = list[str](), 0, None
        last_use = {used: node for node in module.graph.nodes for used in node.all_input_nodes}
        for node in module.graph.nodes:
            if node.op in ("placeholder", "output", "get_attr") or node in skip:
                continue
            if node.target is internals.EXIT_AUTOCAST:
                if lines[-1].endswith(":"):
                    lines.append("    " * depth + "pass")
                depth -= 1
                continue
            own = list(self._statements(module, node))
            if (stack := places.of_node(node)) and stack[-1] != said:
                said = stack[-1]
                own.insert(0, f"# {ascii(Path(said.file).name)[1:-1]}:{said.line}")
            done = [used for used in node.all_input_nodes if last_use[used] is node]
            if done := [used for used in done if used.op.startswith("call") and _is_large(used)]:
                own.append(f"del {self._spell.arguments(done)}")
            lines += ["    " * depth + line for line in own]
            depth += node.target is internals.ENTER_AUTOCAST
        return [*lines, *("    " * depth + line for line in ending)]

    def _statements(self, module: GraphModule, node: Node) -> Iterator[str]:
        spell, target, args = self._spell, node.target, node.args
        if target is internals.ENTER_AUTOCAST:
            kind = "DEVICE" if args[0] == spell.device_type else repr(args[0])
            yield f"with torch.autocast({kind}, {spell.arguments(args[1:], node.kwargs)}):"
        elif target is internals.SET_GRAD_ENABLED:
            yield f"torch.set_grad_enabled({spell.value(args[0])})"
        elif target is operator.setitem:
            yield f"{spell.value(args[0])}[{spell.index(args[1])}] = {spell.value(args[2])}"
        else:
            for used in (used for used in node.all_input_nodes if used.op == "get_attr"):
                if not isinstance(_attribute(module, used), GraphModule):
                    raise Unwritable("it holds a constant tensor or object")
            if isinstance(target, internals.HigherOrderOperator):
                text = yield from self._higher_order(module, node, target.name())
            else:
                text = self._expression(node)
            yield f"{spell.value(node)} = {text}" if node.users else text

    def _expression(self, node: Node) -> str:
        spell, target, args = self._spell, node.target, node.args
        if node.op == "call_module":
            raise Unwritable(f"it calls the module {target}")
        if node.op == "call_method":
            rest = f".{target}({spell.arguments(args[1:], node.kwargs)})"
            return spell.value(args[0]) + ("" if args[0] in self._floats else rest)
        if target is operator.getitem:
            return f"{spell.value(args[0])}[{spell.index(args[1])}]"
        if target in _INFIX:
            return f"{spell.value(args[0])} {_INFIX[target]} {spell.value(args[1])}"
        given: dict[Any, Any] = dict(enumerate(args)) | node.kwargs
        for key in (key for key in _DROPOUTS.get(target, ()) if given.get(key)):
            given[key] = Code(f"{spell.value(given[key])} * DROPOUT")
        places_taken = [given.pop(place) for place in range(len(args))]
        return f"{spell.function(target)}({spell.arguments(places_taken, given)})"

    def _higher_order(self, module: GraphModule, node: Node, name: str) -> Any:
        """Yields what must come first, and returns the call."""
        spell = self._spell
        inner = {n: _attribute(module, n) for n in node.all_input_nodes if n.op == "get_attr"}
        if name.startswith("triton_kernel_wrapper"):
            raise Unwritable("it launches a Triton kernel that is no custom operator")
        if name == "autograd_function_apply":
            function = self._autograd_function(node, *inner.values())
            return f"{function}.apply({spell.arguments(node.args[2:])})"
        for attribute, subgraph in inner.items():
            lines = self._body(subgraph, self._returning(subgraph))
            own = f"{attribute.name}_{len(self._helpers)}_"
            self._helpers.append("\n".join(self._function(own, placeholders(subgraph), lines)))
            yield f"{spell.value(attribute)} = {own}"
        if name == "invoke_subgraph":
            return f"{spell.value(node.args[0])}({spell.arguments(node.args[2:])})"
        if name != "tag_activation_checkpoint":
            spell.imports.add(type(node.target).__module__)
            home = "torch" if name == "cond" else "torch.ops.higher_order"
            return f"{home}.{name}({spell.arguments(node.args, node.kwargs)})"
        call = spell.arguments(node.args, {**node.kwargs, "use_reentrant": False})
        return f"torch.utils.checkpoint.checkpoint({call}{self._policy(*inner.values())})"

    def _policy(self, subgraph: GraphModule) -> str:
        """Has a selective checkpoint note what it keeps, and spells one that keeps the same."""
        context = subgraph.meta.get(internals.CHECKPOINT_CONTEXT)
        if context is None:
            return ""
        if getattr(context, "func", None) is not create_selective_checkpoint_contexts:
            raise Unwritable("a checkpoint in it has a context_fn of its own making")
        given, kept = dict(context.keywords), set[Any]()
        policy = context.args[0] if context.args else given.pop("policy_fn_or_list")

        def noting(ctx: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            choice = policy(ctx, target, *args, **kwargs) if callable(policy) else target in policy
            if choice in _SAVING:
                kept.add(target)
            return choice

        subgraph.meta[internals.CHECKPOINT_CONTEXT] = partial(context.func, noting, **given)
        self._kept.append(kept)
        function = "torch.utils.checkpoint.create_selective_checkpoint_contexts"
        return f", context_fn=partial({function}, KEPT_{len(self._kept) - 1})"

    def _autograd_function(self, node: Node, forward: GraphModule, backward: GraphModule) -> str:
        spell, options = self._spell, dict[str, Any](node.kwargs)
        returned: Any = forward.graph.output_node().args[0]
        outputs, saved = returned
        parameters = placeholders(backward)
        split = len(parameters) - len(saved)
        listed = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        if isinstance(outputs, list | tuple):
            # torch 2.11 returns intermediates too, whose gradients would be filled with zeros.
            used = {user.args[1] for user in node.users if user.users}
            used |= {n for n, gradient in enumerate(parameters[:split]) if gradient.users}
            used |= set(options.get("dirty_idx", ()))
            outputs = listed = [output if n in used else None for n, output in enumerate(listed)]
        tensors = options["saved_for_backward_idx"]
        ending = [f"ctx.save_for_backward({spell.arguments([saved[n] for n in tensors])})"]
        start = [f"{spell.value([parameters[split + n] for n in tensors])} = ctx.saved_tensors"]
        for n in (n for n in range(len(saved)) if n not in tensors):
            ending.append(f"ctx.value_{n} = {spell.value(saved[n])}")
            start.append(f"{spell.value(parameters[split + n])} = ctx.value_{n}")
        for mark in ("non_differentiable", "dirty"):
            if marked := [listed[n] for n in options.get(f"{mark}_idx", ()) if listed[n]]:
                ending.append(f"ctx.mark_{mark}({spell.arguments(marked)})")
        ending.append(f"return {spell.value(tuple(listed) if outputs is listed else outputs)}")
        there = self._body(forward, ending, _outer_switches(forward))
        back = self._body(backward, self._returning(backward), _outer_switches(backward))
        methods = [
            "@staticmethod",
            *self._function("forward", ["ctx", *placeholders(forward)], there),
            "",
            "@staticmethod",
            *self._function("backward", ["ctx", *parameters[:split]], start + back),
        ]
        name = f"Function{len(self._helpers)}"
        self._helpers.append(_block(f"class {name}(torch.autograd.Function):", methods))
        return name


def _outer_switches(module: GraphModule) -> list[Node]:
    """Those that turn gradients off for all of a method, as autograd does by itself."""
    nodes = [node for node in module.graph.nodes if node.target is internals.SET_GRAD_ENABLED]
    return [nodes[0], nodes[-1]] if len(nodes) > 1 and nodes[0].args == (False,) else []


def _stands_for_a_float(node: Node) -> bool:
    """Dynamo hands over a Python float that may change as a tensor."""
    fake = example(node)
    wrapped = isinstance(fake, Tensor) and (fake.ndim, fake.dtype) == (0, torch.float64)
    return wrapped and fake.is_cpu and all(user.target == "item" for user in node.users)


def _dynamic_dims(fake: Any) -> list[int]:
    sizes = fake.shape if isinstance(fake, Tensor) else ()
    return [dim for dim, size in enumerate(sizes) if not str(size).isdigit()]


def _is_large(node: Node) -> bool:
    return isinstance(example(node), Tensor | tuple | list)


def _attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _indented(lines: Sequence[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


def _block(head: str, lines: Sequence[str]) -> str:
    return "\n".join([head, *_indented(lines)])
