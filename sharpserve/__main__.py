from sharpserve.cli import app

app(prog_name="sharpserve")
