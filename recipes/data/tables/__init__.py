"""Text tables, as people and spreadsheets write them.

``reader`` decodes a file, guesses its delimiter and finds its header. ``read_table`` there gives a whole CSV
as cells; ``lists.read_rows`` streams a list whose names need no quotes. ``cells`` parses single values.
``tag_columns`` and ``tag_rows`` read a table that gives each image any number of tags.
"""
