from speedgap.cli import app

app(prog_name="speedgap")
