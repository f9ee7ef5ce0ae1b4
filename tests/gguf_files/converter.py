"""Runs llama.cpp's converter on small models that have no tokenizer: LLAMA_CPP FOLDER...

Each folder gets a file beside it. This is a program, since llama.cpp has its own `gguf` package.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for folder in map(Path, sys.argv[2:]):
        settings = ModelBase.load_hparams(folder, False)
        kind = get_model_class(get_model_architecture(settings, ModelType.TEXT))
        kind.no_mtp = True
        model = kind(folder, gguf.LlamaFileType.ALL_F32, Path(f"{folder}.gguf"))
        model = getattr(model, "impl", model)
        model.set_vocab = model._set_vocab_none
        model.write()
