import pytest

from nodetune.files import text_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_short_file_is_read_as_it_was_written(tmp_path, encoding):
    path = tmp_path / "file"
    for word in ("°C", "µs", "ñ", "naïve café", "Größe", "€5"):
        for text in (f"# {word}\n", f'name = "{word}"\n'):
            path.write_bytes(text.encode(encoding))
            with text_files.open_text(path) as stream:
                assert (text_files.read_text(path), stream.read()) == (text, text)
