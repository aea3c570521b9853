from ckpt_doctor.cli.main import main

main(prog_name="ckpt-doctor")
