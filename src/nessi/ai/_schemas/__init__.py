"""JSON Schema in the forms that vendors take."""
