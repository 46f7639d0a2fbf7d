"""Plausible mistakes, as edits to each reference answer: (old, new, what the check must say)."""

WRONG_ANSWERS = {
    "00/average": [
        (" / dist.get_world_size()", "", "That is the sum"),
        ("dist.get_world_size()", "2", "You divided by 2"),
        ("dist.all_reduce(gradient)", "pass", "not exchanged"),
        ("dist.all_reduce(gradient)", "gradient = dist.all_reduce(gradient)", "returns None"),
    ],
    "00/first-loss": [
        ("math.log(vocab_size)", "round(math.log(vocab_size), 2)", "unrounded"),
        ("math.log(", "math.log2(", "in bits"),
        ("return ", "", "returned None"),
    ],
    "1-1/follow": [
        ("urldefrag(urljoin(page_url, link)).url", "urljoin(page_url, link)", "same page"),
        (
            "urlsplit(url).netloc == urlsplit(page_url).netloc",
            "urlsplit(page_url).netloc in url",
            "hosts whole",
        ),
    ],
    "1-1/main-text": [('"\\n\\n"', '""', "glued together"), ('"main p"', '"p"', "the footer")],
    "1-1/save": [
        ('"licence": ', '"license": ', "with a c"),
        ('"w"', '"a"', "do not append"),
        (' + "\\n"', "", "not JSON"),
        ('"url": url, ', "", "expected"),
    ],
    "2-2/split": [
        ("\\s+", " ", "line break"),
        (
            "piece.split()[-1] not in abbreviations",
            "not piece.endswith(tuple(abbreviations))",
            "whole word",
        ),
        ("[*pieces, text[start:]]", "pieces", "lose a character"),
        ("pieces.append(piece)", "pieces.append(piece.strip())", "lose a character"),
        ("A-ZÅÄÖ", "A-Z", "capitals too"),
        ("not in abbreviations", "", "after an abbreviation"),
        ("|– ", "", "A dash"),
    ],
    "2-2/chance": [
        ("1 - (1", "(1", "being missed"),
        ("s**rows) ** bands", "s**bands) ** rows", "changed places"),
    ],
    "2-2/near-duplicates": [
        ("= 6,", "= 2,", "Use longer bands"),
        (" if similarity(*pair) >= 0.8", "", "under 0.8"),
        ("= 6,", "= 16,", "never share a band"),
        (
            "combinations(bucket, 2)",
            "combinations(range(60), 2) if start == 0 else []",
            "comparisons",
        ),
        (
            "{pair for pair in candidates if",
            "{(a, b + 1) for pair in candidates for a, b in [pair] if",
            "recall 0.00",
        ),
    ],
    "2-4/tidy": [
        ('"".join(kept)', '" ".join(map(str.strip, kept))', "between sentences"),
        ('"".join(kept)', '"".join(kept).strip()', "at the ends"),
        (">= 20", "> 20", "exactly 20"),
        ("    kept = []", "    return text\n    kept = []", "still there"),
        (".strip()", "", "without the space"),
        ("!= kept[-1].strip()", "not in map(str.strip, kept)", "just before"),
        (">= 20", ">= 0", "must be dropped"),
    ],
    "2-4/short-sentences": [
        ("\\s*\\S+\\s*$|", "", "lose a character"),
        ("\\s*\\S+\\s*$|\\s*\\S+", "\\s*\\S+\\s*", "ends in a space"),
        ("    pieces = []", "    return split_sentences(text)\n    pieces = []", "still whole"),
        ('split_sentences(text, "sv")', "[text]", "sentences first"),
        ('"".join', '" ".join', "lose a character"),
    ],
    "3-4/is-held-out": [
        (
            "int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])",
            "hash(text) % 2**64",
            "every process",
        ),
        (
            "hashlib.sha256(text.encode()).digest()[:8]",
            "__import__('os').urandom(8)",
            "two answers",
        ),
        ("< share", "> share", "is asked for"),
    ],
    "3-4/in-shards": [
        ("iter(items)", "iter(list(items))", "whole stream"),
        (
            "while shard := list(islice(items, size))",
            "while len(shard := list(islice(items, size))) == size",
            "is lost",
        ),
    ],
    "3-4/documents-done": [
        (
            'sum(path.read_bytes().count(b"\\n") for path in shards.glob("*.jsonl"))',
            "len(list(__import__('data_prep.jsonl').jsonl.read_texts(shards)))",
            "must give 0",
        ),
        ('"*.jsonl"', '"*"', ".partial"),
        ('path.read_bytes().count(b"\\n")', "len(path.read_text().splitlines())", "U+2028"),
    ],
    "1-3/rank-groups": [
        ("grid.transpose(0, 2, 1)", "grid.transpose(1, 2, 0)", "Those are the pp groups"),
        ("reshape(-1, tp)", "reshape(tp, -1).T", "tensor index changes fastest"),
        (".tolist()", "", "a list of ranks"),
    ],
    "1-3/shard": [
        ("chunk(tp, dim)[rank % tp]", "chunk(world_size, dim)[rank]", "divided by the world size"),
        (
            "chunk(tp, dim)[rank % tp]",
            "movedim(dim, 0)[rank % tp :: tp].movedim(0, dim)",
            "strided",
        ),
        ("rank % tp", "rank", "`rank` is global"),
        ("chunk(tp, dim)", "chunk(tp)", "has shape"),
    ],
    "1-3/operators": [
        ("return total", "return None", "returns None"),
        ("return summed", "return None", "returns None"),
        ("dist.all_reduce(summed)", "pass", "part of X's gradient"),
        ("dist.all_reduce(total)", "pass", "partial result"),
        ("return gradient", "return 2 * gradient", "pass it on"),
        ("x.clone()", "x", "overwrites its argument"),
    ],
    "1-3/parallel-mlp": [
        ("F.gelu", "F.relu", "ReLU"),
        ("@ a)", '@ a, approximate="tanh")', "tanh form"),
        ("g(F.gelu(f(x) @ a) @ b)", "a, b", "Run x through both shards"),
        ("return g(", "return (", "Apply g"),
        ("f(x)", "x", "Apply f"),
        ("F.gelu", "", "GeLU is missing"),
    ],
    "3-5/one-f-one-b": [
        ("stages - stage - 1", "stages", "more activations"),
        ("stages - stage - 1", "0", "Warm up first"),
        ("min(stages - stage - 1, micro_batches)", "stages - stage - 1", "longer than the batch"),
    ],
    "3-5/bubble": [(" + waiting", "", "whole step"), (" / chunks", "", "Interleaving divides")],
    "3-5/positions": [
        (
            "*pieces[rank].tolist(), *pieces[-1 - rank].tolist()",
            "*pieces[rank][:2].tolist(), *pieces[-1 - rank][-2:].tolist()",
            "not always 2",
        ),
        ("pieces[-1 - rank]", "pieces[cp + rank]", "from the back"),
        ("pieces[-1 - rank]", "pieces[rank + 1]", "contiguous"),
    ],
    "3-5/bytes-per-parameter": [
        ("6 + 12", "18", "stay whole"),
        ("6 + 12", "4 + 12", "fp32: 4 bytes"),
    ],
    "1-4/apply-merges": [
        ("min(found)", "found[0]", "lowest rank goes first"),
        ("while found", "if found", "Go on until"),
        ("min(found)", "min(found[::-1], key=lambda f: f[0])", "leftmost"),
    ],
    "1-4/encode": [
        ("split_words(text)", "[text]", "cross words"),
        ("split_words(text)", "split_words(' ' + text)", "space in front"),
        ("split_words(text)", "split_words(text.strip())", "dropped a space"),
        ("vocab[token]", "token", "Look up their ids"),
        ("word.encode()", "word.encode('latin-1')", "two bytes in UTF-8"),
    ],
    "1-4/padded": [
        ("128 * tp", "128", "128 × tp"),
        ("+ step - 1", "", "rounded down"),
        ("+ step - 1", "+ step", "multiple already"),
    ],
    "1-5/parse-header": [
        ("unpack_from", "unpack", "use unpack_from"),
        ('"<9s', '"9s', "start with '<'"),
        (" - 1", "", "plus one"),
        ("boundaries - 1", "sequences", "from D"),
    ],
    "1-5/read-sequence": [
        (" // tokens.itemsize", "", "count bytes"),
        ("tokens.itemsize", "2", "not always 2"),
    ],
    "1-5/pack": [
        ("seq_length, seq_length)", "seq_length, seq_length + 1)", "also the next one's first"),
        ("seq_length, seq_length)", "seq_length)", "shift by 1"),
        ("seq_length + 1]", "seq_length]", "the last is a label"),
        ("- seq_length,", "- seq_length - 1,", "fits exactly"),
    ],
    "1-5/read-samples": [
        (
            "sum(int(tokens[start : start + length].sum()) ",
            "list(tokens[start : start + length] ",
            "reads no byte",
        ),
        (".sum())", ".size)", "without reading"),
        ("start : start + length", "start", "only the first token"),
    ],
    "2-1/sha256": [
        ("while chunk", "if chunk", "first chunk"),
        ("2**20", "", "whole file in memory"),
    ],
    "2-1/read-documents": [
        ('iter("text")', 'iter("sentence")', "each sentence"),
        ('r"\\1"', 'r" \\1"', "space before punctuation"),
        ('root.iter("text")', "[root]", "whole corpus"),
    ],
    "2-3/count-pairs": [
        ("+= count", "+= 1", "Weigh each pair"),
        ("+= count", "= count", "overwriting"),
        ("pairwise(word)", "set(pairwise(word))", "twice"),
    ],
    "2-3/merge-pair": [
        ("< len(word)", "< len(word) - 1", "last symbol"),
        ("== pair", "== pair and not i", "every occurrence"),
        ("tuple(merged)", "merged", "Return a tuple"),
    ],
    "2-3/extend": [
        ("vocab | added", "{token: n for n, token in enumerate(added)}", "from scratch"),
        ("merges + learnt", "learnt", "starts from scratch"),
        ("merges + learnt", "learnt + merges", "go last"),
        ("len(vocab) + n", "len(vocab) - 1 + n", "shares an id"),
        ("vocab | added", "vocab.update(added) or vocab", "changed the arguments"),
    ],
    "1-6/marked-step": [
        ("optimizer.step()", "optimizer.zero_grad(); optimizer.step()", "nothing is learnt"),
        ('with annotate("step"):', "if True:", "belongs in: step > data"),
        ('with annotate("backward"):', 'with annotate("forward"):', "step > backward"),
        ("optimizer.zero_grad()", "pass", "zero_grad"),
    ],
    "1-6/idle-share": [
        ("(busy_until - ordered[0][0])", "(ordered[-1][1] - ordered[0][0])", "ends last"),
        ("max(busy_until, end)", "end", "latest end"),
        ("sorted(kernels)", "kernels", "in that order"),
        ("(busy_until - ordered[0][0])", "busy_until", "expected 0.6"),
        ("return idle /", "return 1 - idle /", "busy share"),
    ],
    "1-6/bus-bandwidth": [
        ("2 * (ranks - 1) * (size_bytes / ranks)", "size_bytes", "really sends"),
        ("2 * ", "", "two rounds"),
        ("(size_bytes / ranks)", "size_bytes", "pieces"),
    ],
    "1-6/my-settings": [
        ('"micro_batch_size": 8', '"micro_batch_size": 16, "world_size": 2', "Make that product"),
        ('"micro_batch_size": 8', '"train_samples": 100', "not yours to change"),
        ('"micro_batch_size": 8', '"micro_batch_size": 128', "not a multiple"),
        ("return {", "return {} if True else {", "naive settings"),
    ],
    "1-2/count-parameters": [
        ("13 * h", "4 * h", "has a bias"),
        (" + 2 * h", "", "last LayerNorm"),
        ("(vocab + positions)", "(2 * vocab + positions)", "count it once"),
        (" + 13 * h", "", "biases and norms"),
    ],
    "1-2/days": [
        ("(8 if recompute else 6)", "8", "8 includes recomputation"),
        ("(8 if recompute else 6)", "6", "runs twice"),
        (" / 86_400", "", "seconds"),
    ],
    "1-2/days-from-mfu": [
        ("recompute=False", "recompute", "33% too high"),
        ("peak_tflops * mfu", "peak_tflops", "reaches the peak"),
    ],
    "1-2/state-gib": [
        ("6 + 12 /", "4 + 12 /", "not 16"),
        ("6 + 12 /", "18 /", "stay whole"),
        ("2**30", "1e9", "are GB"),
    ],
    "2-5/activation-gib": [
        ("layers + 16", "layers + 15", "on top of the inputs"),
        ("layers + 16", "layers", "being recomputed"),
        ("16 * layers", "16", "Every one of the layers"),
    ],
    "2-5/my-model": [
        ("0.8 * rules", "rules", "Stay under"),
        ("rules.ranks,", "4,", "needs more"),
        ('"num_layers": layers}', '"num_layers": 1}', "Go bigger"),
        ("0.8 * rules", "1.5 * rules", "would need"),
        (
            '"num_layers": layers}',
            '"num_layers": layers, "train_iters": 0}',
            "train_iters is fixed",
        ),
    ],
    "2-5/on-two-a100s": [
        ('"tensor_model_parallel_size": 2', '"use_distributed_optimizer": True', "would need"),
        ('"num_layers": 32', '"num_layers": 16', "not twice the record"),
    ],
    "3-1/factors": [
        ("width / base_width", "width // base_width", "whole number"),
        ("1 / math.sqrt(m)", "1 / m", "partly cancel"),
        ('"lr": 1 / m', '"lr": 1 / math.sqrt(m)', "line up"),
    ],
    "3-1/best-rates": [
        ("point.mup == mup and ", "", "Keep only"),
        ("min(", "max(", "lowest loss"),
        (" and point.val_loss is not None", "", "TypeError"),
    ],
    "3-2/corrupt": [
        ("encoder + tokens[at:]", "encoder", "are lost"),
        ('[*target, "[EOS]"]', "target", "learns to stop"),
    ],
    "3-2/accumulation": [
        ("batch % at_once", "batch % (at_once // micro)", "whole micro-batches"),
        (" // tp", "", "share their samples"),
        ("None if batch % at_once else ", "", "dropped"),
    ],
    "3-3/epoch-steps": [
        ("length - 1)", "length)", "its label"),
        (" + 1\n", "\n", "window at 0"),
        ("// stride", "// length", "not always the length"),
    ],
    "3-3/accumulate": [
        ("(loss * len(x_piece) / len(x))", "loss", "twice too large"),
        ("* len(x_piece) / len(x)", "/ len(x.split(micro))", "last piece is smaller"),
    ],
    "3-3/fit": [
        (
            "np.log(tokens), np.log(losses)",
            "np.log(tokens[::2]), np.log(losses[::2])",
            "every point",
        ),
        ("-slope", "slope", "minus the slope"),
        ("np.exp(intercept)", "intercept", "ln A"),
    ],
    "3-6/first-difference": [
        ("<= tolerance", "<= 1e-4", "that is given"),
        ("<= tolerance", "< tolerance", "is not more"),
        ("not abs(x - y) <= tolerance", "x != x or abs(x - y) > tolerance", "NaN slipped"),
        ("strict=True), 1)", "strict=True))", "count from 1"),
        ("not abs(x - y) <=", "abs(x - y) >", "NaN slipped"),
        ("abs(x - y)", "(x - y)", "either way"),
    ],
    "3-6/diagnosis": [
        ("unfinalised", "unfinalized", "not in the table"),
        ('"A": "unfinalised"', '"A": "summed"', "its trace"),
        ('"E": "stale"', '"E": "leak"', "too good"),
    ],
    "3-6/copies-agree": [
        ("torch.equal(", "torch.allclose(", "exactly"),
        ("torch.equal(largest, smallest)", "torch.equal(largest, weight)", "same answer"),
        (".detach().clone()", "", "changed the weight"),
        (
            "weight.detach().clone(), weight.detach().clone()",
            "weight.sum(), weight.sum()",
            "every value",
        ),
    ],
    "2-6/bits-per-byte": [
        (" / math.log(2)", "", "nats per byte"),
        ("text_bytes\n", "tokens\n", "per token"),
        (" * tokens", "", "a mean"),
    ],
    "2-6/bigram-table": [
        (
            "np.add.at(counts, (tokens[:-1], tokens[1:]), 1)",
            "counts[tokens[:-1], tokens[1:]] += 1",
            "counted once",
        ),
        (", keepdims=True", "", "keepdims"),
        ("axis=1", "axis=0", "the columns"),
        ("tokens[:-1], tokens[1:]", "tokens[1:], tokens[:-1]", "earlier token"),
    ],
    "2-6/probabilities": [
        ("/ temperature", "* temperature", "do not multiply"),
        (" - logits.max()", "", "overflows"),
        ("[:-top_k]", "[top_k:]", "worst tokens"),
        ("[:-top_k]", "[:-2]", "top 3"),
    ],
}
