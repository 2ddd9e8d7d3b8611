"""transformers refuses a GGUF file whose metadata has an array of arrays, which the `gguf` package writes."""

from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
from transformers.integrations.gguf import GgufHeader

with TemporaryDirectory() as folder:
    path = Path(folder, "model.gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("key", [[1, 2]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    try:
        GgufHeader.from_file(str(path))
        print("loads")
    except ValueError as error:
        print(error)
