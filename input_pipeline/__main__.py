from input_pipeline.cli import main

raise SystemExit(main())
