from exjax.cli import main

raise SystemExit(main())
