import doc_tables


def test_the_generated_tables_are_current():
    for path, text in doc_tables.updated_pages().items():
        assert path.read_text() == text, "run tools/doc_tables.py"
