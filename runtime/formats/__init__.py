"""The field's file formats for networks of tables."""
