def right_in_tags(completions, answer, **other):
    """The model never answers in this form unless it has been shown it."""
    return [float(text.strip() == f"<answer>{gold}</answer>") for text, gold in zip(completions, answer, strict=True)]
