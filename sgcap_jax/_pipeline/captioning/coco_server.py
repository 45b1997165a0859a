"""What is known of COCO's test server. It imports nothing, so that help is quick."""

IMAGE_COUNTS = {"val2014": 40_504, "test2014": 40_775}
SERVER_IS_CLOSED = (
  "CodaLab, which ran COCO's test server, took no submissions after 2025, and no "
  "successor was known in April 2026. This command only writes the file, and sends it "
  "nowhere."
)
